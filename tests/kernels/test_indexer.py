"""Compares the public operators with plain PyTorch in fp64, as twins and as kernels.

Kernels run on the GPU if there is one, or else in Triton's interpreter, which has no bf16.
"""

import importlib
import itertools
import math

import pytest
import torch

import s1_kernels
from s1_kernels import (
    mm_bpr,
    mm_rpr,
    mm_rrr,
    ops,
    reduce_rr,
    softmax_inplace_r,
    summarize_pages,
    top_k_pages,
)

ON_GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
NAN, INF, GUARD = math.nan, math.inf, 77
MARGIN = 64  # This many guard values lie on either side of an output.
LENGTHS = [3, 0, 1, 7, 0]  # These are the sequences' lengths.
REDUCERS = {
    "mean": lambda x, axis: x.mean(axis),
    "max": lambda x, axis: x.max(axis).values,
    "min": lambda x, axis: x.min(axis).values,
    "l2": lambda x, axis: x.square().sum(axis).sqrt(),
    "sum": lambda x, axis: x.sum(axis),
}


@pytest.fixture(params=["twin", "kernel"])
def backend(request, monkeypatch):
    """Makes the tensors of a test, and with them its calls, go to the twins or to the kernels."""
    torch.manual_seed(0)
    if request.param == "kernel" and not ON_GPU:
        pytest.importorskip("triton")
        kernels = importlib.import_module("s1_kernels.gpu")
        for name in set(s1_kernels.__all__) - {"mm_rrr"}:  # That one calls `mm_rpr`.
            monkeypatch.setattr(ops, name, getattr(kernels, name))
    with torch.device("cuda" if request.param == "kernel" and ON_GPU else "cpu"):
        yield request.param


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request, backend):
    if (backend, request.param, ON_GPU) == ("kernel", "bfloat16", False):
        pytest.skip("needs a CUDA card")
    return getattr(torch, request.param)


class Guarded:
    """Holds a tensor that is filled with guard values and surrounded by them."""

    def __init__(self, *shape, dtype):
        self._memory = torch.full((math.prod(shape) + 2 * MARGIN,), GUARD, dtype=dtype)
        self.tensor = self._memory[MARGIN:-MARGIN].view(shape)

    def assert_holds(self, expected, written):
        """Asserts that the entries `written` are near `expected`, and all others are guards."""
        ours, rest = self.tensor[written].double(), self._memory.clone()
        assert ours.shape == expected.shape
        assert (ours - expected).norm() <= TOLERANCE[self.tensor.dtype] * expected.norm()
        rest[MARGIN:-MARGIN].view(self.tensor.shape)[written] = GUARD
        assert (rest == GUARD).all()


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def ragged(lengths=LENGTHS):
    """Returns offsets, the entries they cover, and a capacity with spare entries at both ends."""
    offsets = list(itertools.accumulate(lengths, initial=2))
    return ints(offsets), slice(offsets[0], offsets[-1]), offsets[-1] + 3


def poisoned(capacity, used, *tile, dtype):
    """Returns random values in the entries `used`, and NaN in those that must not be read."""
    x = torch.full((capacity, *tile), NAN, dtype=dtype)
    x[used] = torch.randn(x[used].shape).to(dtype)
    return x


def check_matmuls(dtype, group, keys, dim, lengths=LENGTHS):
    offsets, used, capacity = ragged(lengths)
    indices = torch.randperm(capacity + 4)[:capacity].int()
    pool = poisoned(capacity + 4, indices[used], keys, dim, dtype=dtype)
    pages = pool[indices]
    indices[: used.start] = indices[used.stop :] = 1 << 30
    by_sequence = torch.randn(len(lengths), group, dim).to(dtype)
    by_entry = poisoned(capacity, used, group, dim, dtype=dtype)
    for operator, arguments, queries in (
        (mm_bpr, (by_sequence, pool, indices), by_sequence.repeat_interleave(ints(lengths), 0)),
        (mm_rrr, (by_entry, pages), by_entry[used]),
        (mm_rpr, (by_entry, pool, indices), by_entry[used]),
    ):
        out = Guarded(capacity, keys, group, dtype=dtype)
        assert operator(*arguments, offsets, out=out.tensor) is out.tensor
        out.assert_holds(torch.einsum("scd,sgd->scg", pages[used].double(), queries.double()), used)


@pytest.mark.parametrize("dim", [64, 72, 128, 256])
@pytest.mark.parametrize("group", [1, 2, 3, 4, 5, 6, 7, 8, 12, 16])
def test_matmuls(dtype, group, dim):
    check_matmuls(dtype, group, 5, dim, [2, 0, 1])


@pytest.mark.parametrize(
    ("group", "keys", "dim"), [(1, 1, 1), (3, 1, 64), (4, 64, 24), (70, 3, 7), (5, 100, 300)]
)
def test_matmuls_at_any_extent(dtype, group, keys, dim):
    check_matmuls(dtype, group, keys, dim)


@pytest.mark.parametrize("lengths", [[], [0, 0], [1], [0, 0, 0, 0, 0, 0, 90]])
def test_matmuls_of_empty_and_uneven_sequences(backend, lengths):
    check_matmuls(torch.float32, 3, 3, 20, lengths)


def test_matmuls_read_views_and_write_another_dtype(dtype):
    queries = torch.randn(3, 2, 40).to(dtype).transpose(0, 1)[..., 8:32]
    pool = torch.randn(6, 2, 5, 30).to(dtype)[:, 1, :, 3:27]
    indices, out = torch.tensor([5, 0, 2]), Guarded(3, 5, 3, dtype=torch.float32)
    mm_bpr(queries, pool, indices, torch.tensor([0, 1, 3]), out=out.tensor)
    out.assert_holds(pool[indices].double() @ queries[[0, 1, 1]].double().mT, slice(None))


def test_without_out_the_result_has_the_inputs_dtype_and_zeros_outside_every_sequence(dtype):
    ones = torch.ones(3, 2, 4, dtype=dtype, requires_grad=True)
    scores = mm_rrr(ones, ones, ints([0, 2]))
    assert (scores.dtype, scores.flatten(1).tolist()) == (dtype, [[4] * 4, [4] * 4, [0] * 4])
    assert reduce_rr(ones, ints([1, 3]), -1, "sum").tolist() == [[0, 0], [4, 4], [4, 4]]


def test_sums_are_kept_in_fp32(dtype):
    """Summed in either half type, ones would stall at 2,048 or before."""
    ones, offsets, out = torch.ones(1, 1, 3001, dtype=dtype), ints([0, 1]), torch.empty(1, 1, 1)
    with torch.autocast(ones.device.type):
        assert mm_rrr(ones, ones, offsets, out=out).item() == 3001
    assert reduce_rr(ones, offsets, 2, "sum", out=out[0].zero_()).item() == 3001


@pytest.mark.parametrize("tile", [(4, 8), (3, 5), (3, 8), (8, 5), (7, 7), (1, 3), (19, 300)])
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("reduction", REDUCERS)
def test_reductions(dtype, reduction, axis, tile):
    offsets, used, capacity = ragged()
    mixed = poisoned(capacity, used, *tile, dtype=dtype)
    for x in (mixed, -1 - mixed.abs(), 1 + mixed.abs()):  # Padding with 0 would win these.
        out = Guarded(capacity, tile[2 - axis], dtype=dtype)
        reduce_rr(x, offsets, axis, reduction, out=out.tensor)
        out.assert_holds(REDUCERS[reduction](x[used].double(), axis), used)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy warns.
@pytest.mark.parametrize("reduction", REDUCERS)
def test_reductions_treat_nan_and_infinity_as_pytorch_does(backend, reduction):
    x = torch.tensor([[1, NAN, 2], [INF, 1, 2], [-INF] * 3, [INF] * 3, [NAN] * 3])[:, None]
    expected = REDUCERS[reduction](x, 2)
    torch.testing.assert_close(reduce_rr(x, ints([0, 5]), 2, reduction), expected, equal_nan=True)


@pytest.mark.parametrize("tile", [(4, 8), (4, 3), (2, 7), (8, 5), (4, 6), (1, 1), (9, 15)])
@pytest.mark.parametrize(("first", "last"), [(0, 0), (1, 2)])
def test_softmax(dtype, tile, first, last):
    offsets, _, capacity = ragged([*LENGTHS, 4, 150])
    spans = [range(a + first, b - last) for a, b in itertools.pairwise(offsets.tolist())]
    written, x = [entry for span in spans for entry in span], Guarded(capacity, *tile, dtype=dtype)
    x.tensor[written] = (3 * torch.randn(len(written), *tile) - 20).to(dtype)
    expected = torch.cat([(0.7 * x.tensor[list(span)].double()).softmax(0) for span in spans])
    result = softmax_inplace_r(x.tensor, offsets, 0.7, reserved_first=first, reserved_last=last)
    assert result is x.tensor
    x.assert_holds(expected, written)


@pytest.mark.parametrize("scale", [1, -0.5])
def test_softmax_of_a_long_sequence_with_large_and_masked_scores(backend, scale):
    x = Guarded(3000, 1, 3, dtype=torch.float32)
    x.tensor.copy_(torch.randn(3000, 1, 3).mul(8).round() / 4 + 1000)
    x.tensor[:600] = x.tensor[::7] = -INF * scale
    expected = (scale * x.tensor.double()).softmax(0)
    softmax_inplace_r(x.tensor, ints([0, 3000]), scale)
    x.assert_holds(expected, slice(None))


@pytest.mark.parametrize(("keys", "dim"), [(64, 64), (64, 72), (7, 128), (40, 256), (1, 3)])
@pytest.mark.parametrize("reduction", ["mean", "max", "min"])
def test_page_summaries(dtype, reduction, keys, dim):
    lengths = {4: keys, 0: 1, 6: (keys + 1) // 2}  # The keys are page numbers.
    pages = torch.full((8, keys, dim), NAN, dtype=dtype)
    for page, length in lengths.items():
        size = 1 + torch.rand(length, dim)
        pages[page, :length] = (-size if reduction == "max" else size).to(dtype)
    expected = [REDUCERS[reduction](pages[p, :n].double(), 0) for p, n in lengths.items()]
    out = Guarded(8, 2, dim, dtype=dtype)
    listed = ints([*lengths, 2, -5]), ints([*lengths.values(), 0, 0])
    summarize_pages(pages, *listed, reduction, out=out.tensor[:, 1])
    out.assert_holds(torch.stack(expected), (list(lengths), 1))


def best_pages(scores, budget, first, last):
    def worth(place):
        is_reserved = place < first or place >= len(scores) - last
        return is_reserved, -INF if math.isnan(scores[place]) else scores[place], -place

    return sorted(sorted(range(len(scores)), key=worth)[-budget:])


@pytest.mark.parametrize(
    ("budget", "first", "last"), [(1, 0, 0), (3, 1, 2), (7, 2, 1), (1100, 0, 3)]
)
def test_top_k(dtype, budget, first, last):
    offsets, used, capacity = ragged([*LENGTHS, 8, 40, 1300])
    indices = torch.randperm(capacity).int()
    distinct = poisoned(capacity, used, dtype=dtype)
    awkward = torch.tensor([NAN, -INF, INF, 0.0, -0.0, -1.5, 1.5], dtype=dtype)
    for scores in (distinct, -distinct.abs(), awkward[torch.randint(7, (capacity,))]):
        expected = torch.full((len(offsets) - 1, budget), -1.0, dtype=torch.float64)
        for row, (start, end) in zip(expected, itertools.pairwise(offsets.tolist()), strict=True):
            places = best_pages(scores[start:end].tolist(), budget, first, last)
            row[: len(places)] = indices[start:end][places]
        memory = torch.full((len(expected) + 2, budget), GUARD, dtype=torch.int32)
        reserved = {"reserved_first": first, "reserved_last": last}
        top_k_pages(scores, indices, offsets, budget, **reserved, out=memory[1:-1])
        assert torch.equal(memory[1:-1].double(), expected)
        assert (memory[[0, -1]] == GUARD).all()


def test_a_tie_goes_to_the_earlier_page(backend):
    scores, indices = torch.tensor([1.0, 2, 1, 1, 2, 0]), torch.tensor([9, 8, 7, 6, 5, 4])
    assert top_k_pages(scores, indices, ints([0, 6]), 4).tolist() == [[9, 8, 7, 5]]


def test_nothing_to_do(backend):
    none, offsets = torch.empty(0, 2, 3), ints([0, 0])
    assert mm_bpr(torch.ones(1, 4, 3), none, ints([]), offsets).shape == (0, 2, 4)
    assert reduce_rr(none, offsets, 1, "max").shape == (0, 3)
    assert softmax_inplace_r(none, offsets) is none
    assert summarize_pages(none, ints([]), ints([]), "min").shape == (0, 3)
    assert top_k_pages(torch.empty(0), ints([]), offsets, 2).tolist() == [[-1, -1]]
    assert top_k_pages(torch.empty(0), ints([]), ints([0]), 2).shape == (0, 2)


def test_a_kernel_stays_inside_its_tensors_whatever_the_device_holds():
    kernels = pytest.importorskip("s1_kernels.gpu")
    with torch.device("cuda" if ON_GPU else "cpu"):
        pages, out = torch.ones(2, 1, 4), Guarded(3, 1, 1, dtype=torch.float32)
        kernels.mm_bpr(pages[:1], pages, ints([1, 1 << 30, -1]), ints([-9, 99]), out.tensor)
        assert out.tensor.isnan().flatten().tolist() == [False, True, True]
        out.tensor.nan_to_num_(4)
        out.assert_holds(torch.full((3, 1, 1), 4.0), slice(None))
        out = Guarded(2, 4, dtype=torch.float32)
        kernels.summarize_pages(pages, ints([1, 2, -1]), ints([9, 1, 1]), "mean", out.tensor)
        out.assert_holds(torch.ones(4), 1)


def choose_pages(queries, keys, indices, lengths, offsets):
    """Runs every operator, one after another."""
    means = summarize_pages(keys, indices, lengths, "mean")[:, None]
    scores = softmax_inplace_r(mm_bpr(queries, means, indices, offsets), offsets, reserved_last=1)
    best = reduce_rr(scores, offsets, 2, "max")[:, 0]
    lists = top_k_pages(best, indices, offsets, 4, reserved_last=1)
    return scores, lists, mm_rrr(keys, keys, offsets), mm_rpr(keys, keys, indices, offsets)


@pytest.mark.gpu
def test_a_captured_graph_follows_the_lengths_in_device_memory():
    def inputs(offsets):
        with torch.device("cuda"):
            lists = torch.randperm(30).int(), torch.randint(1, 6, (30,)).int(), ints(offsets)
            return torch.randn(3, 5, 72), torch.randn(30, 5, 72), *lists

    static, graph = inputs([0, 1, 2, 3]), torch.cuda.CUDAGraph()
    choose_pages(*static)
    with torch.cuda.graph(graph):
        replayed = choose_pages(*static)
    for offsets in ([0, 10, 10, 30], [0, 20, 21, 23], [0, 0, 0, 0]):
        for buffer, fresh in zip(static, inputs(offsets), strict=True):
            buffer.copy_(fresh)
        graph.replay()
        on_host = choose_pages(*(buffer.cpu() for buffer in static))
        torch.testing.assert_close(replayed, on_host, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_pages_past_two_to_the_31_elements():
    with torch.device("cuda"):
        pool = torch.empty((1 << 17) + 2, 64, 256, dtype=torch.bfloat16)
        queries, last = torch.randn(1, 3, 256).bfloat16(), ints([len(pool) - 1])
        pool[-1] = torch.randn(64, 256)
        scores = mm_bpr(queries, pool, last, ints([0, 1]), out=torch.empty(1, 64, 3))
        torch.testing.assert_close(
            scores, pool[-1:].float() @ queries.float().mT, rtol=0, atol=1e-3
        )
        assert torch.equal(summarize_pages(pool, last, ints([64]), "max")[-1], pool[-1].amax(0))
        largest = reduce_rr(pool, ints([len(pool) - 1, len(pool)]), 2, "max")
        assert torch.equal(largest[-1], pool[-1].amax(1))
