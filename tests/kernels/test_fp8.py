"""The FP8 kernels against their twins, and the twins against unquantized arithmetic."""

import pytest
import torch
import torch.nn.functional as F
from triton.runtime import interpreter

from s1_kernels import twins
from s1_kernels.fp8 import E4M3, Fp8Rows
from support.kernels import DEVICE, HALF, ON_GPU, each_implementation, gpu

pytestmark = pytest.mark.skipif(
    ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="this card has no FP8"
)


@pytest.fixture(autouse=True)
def rounding_as_on_a_gpu(monkeypatch):
    """The interpreter's own rounding to e4m3 drops the carry into the exponent."""
    convert = interpreter._convert_float

    def rounded(values, source, target, mode):
        if not target.is_fp8():
            return convert(values, source, target, mode)
        return torch.tensor(values).to(E4M3).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", rounded)


def rows_of_any_size(rows, width):
    """Each row has another magnitude, and the last is all zeros."""
    torch.manual_seed(width)
    x = (
        torch.randn(rows, width, device=DEVICE)
        * torch.logspace(-2, 2, rows, device=DEVICE)[:, None]
    )
    x[-1] = 0
    return x.to(HALF)


def assert_rounded(rows, exact):
    """e4m3 has three bits of mantissa, and reaches 2**-9 from a largest value of 448."""
    largest = exact.abs().amax(1, keepdim=True).float()
    error = (rows.values.float() * rows.scales[:, None] - exact).abs()
    assert (error <= 1.001 * torch.maximum(exact.abs() / 16, largest / 448 / 1024)).all()
    assert torch.allclose(rows.scales, largest[:, 0] / 448, rtol=1e-4, atol=1e-20)


@each_implementation
@pytest.mark.parametrize("width", [88, 9216])
def test_quantize(ops, width):
    x = rows_of_any_size(5, width)
    assert_rounded(ops.quantize(x), x.float())


@each_implementation
@pytest.mark.parametrize("width", [88, 2560])
def test_add_norm_quantizes(ops, width):
    update, weight = rows_of_any_size(5, width), torch.randn(width, device=DEVICE)
    out, residual = Fp8Rows.empty(5, width, DEVICE), update.float()
    ops.add_norm(update, residual, weight, None, 1e-6, out, None, None)
    assert_rounded(out, F.rms_norm(2 * update.float(), [width], weight, 1e-6))


@each_implementation
@pytest.mark.parametrize(("heads", "dim"), [(3, 20), (48, 128)])
def test_gated_norm_quantizes_across_heads(ops, heads, dim):
    x, weight = (
        rows_of_any_size(4, heads * dim).view(4, heads, dim),
        torch.randn(dim, device=DEVICE),
    )
    gate, out = torch.randn_like(x), Fp8Rows.empty(4, heads * dim, DEVICE)
    ops.gated_norm(x, gate, weight, 1e-6, out)
    assert_rounded(
        out, (F.rms_norm(x.float(), [dim], weight, 1e-6) * F.silu(gate.float())).flatten(1)
    )


@each_implementation
@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("width", [88, 384])
def test_fp8_linear_multiplies_what_the_rows_stand_for(ops, width, is_gated):
    x, weight = (twins.quantize(rows_of_any_size(n, width) / 100) for n in (70, 2 * 72))
    exact = F.linear(*(each.values.double() * each.scales[:, None] for each in (x, weight)))
    expected = F.silu(exact[:, :72]) * exact[:, 72:] if is_gated else exact
    ours = ops.fp8_linear(x, weight, is_gated, torch.float32, False)
    # Hopper's tensor cores keep about 14 bits of an FP8 sum.
    assert ((ours - expected).norm(dim=1) <= 4e-3 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize(
    ("rows", "columns"), [(64, 96), (64, 320), (96, 320), (160, 320), (200, 512), (2200, 128)]
)
def test_hoppers_tiles(hopper, rows, columns, is_gated):
    x, weight = (twins.quantize(rows_of_any_size(n, 144) / 100) for n in (rows, columns))
    ours, expected = (ops.fp8_linear(x, weight, is_gated, HALF, False) for ops in (gpu, twins))
    assert (ours - expected).float().norm() <= 1e-2 * expected.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "is_gated"), [(2560, False), (12352, False), (18432, True)])
def test_every_tile_gives_the_same_bits(columns, is_gated):
    x, weight = (gpu.quantize(rows_of_any_size(n, 2560) / 100) for n in (4096, columns))
    pinned = gpu.fp8_linear(x, weight, is_gated, HALF, True)
    for rows in range(64, 4097, 16):
        assert torch.equal(gpu.fp8_linear(x[:rows], weight, is_gated, HALF, False), pinned[:rows])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [384, 2560, 9216])
def test_long_sums_are_as_exact_as_the_librarys_fast_ones(width):
    """Each row of `x` is also a row of the weight, and Hopper loses most on such a sum."""
    x, weight = (twins.quantize(rows_of_any_size(n, width) / 100) for n in (70, 144))
    exact = F.linear(*(each.values.double() * each.scales[:, None] for each in (x, weight)))
    operands = x.values, weight.values.T, x.scales[:, None], weight.scales[None]
    library = torch._scaled_mm(*operands, out_dtype=HALF, use_fast_accum=True)
    ours = gpu.fp8_linear(x, weight, False, HALF, False)
    assert (ours - exact).norm() <= 1.1 * (library - exact).norm()
