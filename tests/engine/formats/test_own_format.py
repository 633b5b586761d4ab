"""A decision format that is defined here alone is served whole, with no change to the engine.

It has no preamble and no vision. A question is two segments, one with its options in reverse, and a
pointer head reads every option's last token. The oracle shares no code with it but the head's file.
"""

import dataclasses
import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, Qwen3_5ForCausalLM

from s1.v1.decision_pb2 import PredictRequest
from s1_client import to_numpy
from s1_engine import Settings
from s1_engine.core.messages import Request
from s1_engine.formats.base import DecisionFormat
from s1_engine.inputs.parts import Control, MarkedText, Prompt
from s1_engine.loading import registry
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.reference import Reference
from s1_kernels import ops
from support.calls import refused
from support.records import assert_numbered, of_kind, subscribed, through_decisions
from support.samples import TREE, launches, logits, png, question, serve, tree
from support.stock import attending_with
from support.taped import TapedCapturer
from support.waiting import held_engine

ASKED = [
    question("Accept this address", "Confirm address", "Go back", "Wait"),
    question("Leave", "Help", "Sign out"),
]
# Each of its segments reads 151 rows, and a step reads 128.
MANY = [question("Open an order", *(f"Order {number}" for number in range(150)))]


@dataclasses.dataclass
class PointerHead:
    weight: torch.Tensor  # The queries' rows come first, and then the keys'.
    num_outputs = 16

    def __call__(self, hidden, out):
        ops.head_logits(F.layer_norm(hidden, hidden.shape[1:]), self.weight, out)


class BothWays(DecisionFormat):
    markers = ("both_ways.json",)
    max_options = 200
    max_prompt_tokens = 5000
    max_step_reads = 128

    def __init__(self, folders):
        super().__init__(folders)
        self._temperature = json.loads((folders.model / "both_ways.json").read_text())[
            "temperature"
        ]

    def prompts(self, request):
        state = (f"Context:\n{request.text}",)
        return [Prompt(state, self._segments(q), len("Context:\n")) for q in request.questions]

    def head_shapes(self, width):
        return {"weight": (16, width)}

    def stored_head(self):
        return (path := self.folders.model / "pointer.safetensors"), load_file(path)

    def head(self, weights):
        return PointerHead(weights.own["weight"])

    def logits(self, question, outputs):
        forward, backward = ((o[..., :-1, 8:] * o[..., -1:, :8]).sum(-1) for o in outputs)
        return (forward + backward[..., ::-1]) / self._temperature

    def confidence(self, question, probabilities):
        return max(probabilities)

    @staticmethod
    def _segments(question):
        forward = [Control("<|im_start|>"), question.goal]
        for option in question.options:
            forward += option.label, Control("<|im_end|>", is_read=True)
        lines = [f"\n{option.label}" for option in reversed(question.options)]
        backward = MarkedText("".join(lines) + "\n?", tuple(itertools.accumulate(map(len, lines))))
        return (*forward, Control("<think>")), (Control("<tool_call>"), backward)


class Oracle:
    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = Qwen3_5ForCausalLM.from_pretrained(folder).model
        self.queries, self.keys = load_file(folder / "pointer.safetensors")["weight"].split(8)

    def rows(self, asked, text):
        """Each of a question's two prompts, as its ids and the positions that are read."""
        encode, labels = self.tokenizer.encode, [option.label for option in asked.options]
        state = encode(f"Context:\n{text}")
        forward = state + encode(f"<|im_start|>{asked.goal}")
        backward, forward_reads, backward_reads = state + encode("<tool_call>"), [], []
        for label, opposite in zip(labels, reversed(labels), strict=True):
            forward_reads.append(len(forward := forward + encode(f"{label}<|im_end|>")) - 1)
            backward_reads.append(len(backward := backward + encode(f"\n{opposite}")) - 1)
        forward, backward = forward + encode("<think>"), backward + encode("\n?")
        return [
            (forward, [*forward_reads, len(forward) - 1]),
            (backward, [*backward_reads, len(backward) - 1]),
        ]

    @torch.no_grad()
    def hidden(self, ids):
        """Each block's output, [layers, tokens, width]."""
        outputs = []
        hooks = [
            layer.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
            for layer in self.model.layers
        ]
        self.model(torch.tensor([ids]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.stack(outputs)

    @torch.no_grad()
    def lenses(self, asked, text):
        """The probabilities after each layer. The last layer's are the answer."""
        scores = []
        for ids, reads in self.rows(asked, text):
            normed = F.layer_norm(self.model.norm(self.hidden(ids)[:, reads]), [88])
            keys, query = normed[:, :-1] @ self.keys.T, normed[:, -1] @ self.queries.T
            scores.append(torch.einsum("lod,ld->lo", keys, query))
        return ((scores[0] + scores[1].flip(1)) / 2.5).softmax(1).numpy()


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("both-ways")
    Qwen3_5ForCausalLM.from_pretrained(tiny.model).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny.model).save_pretrained(folder)
    weight = torch.randn(16, 88, generator=torch.Generator().manual_seed(0)) / 9
    save_file({"weight": weight}, folder / "pointer.safetensors")
    (folder / "both_ways.json").write_text('{"temperature": 2.5}')
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.FORMATS, "both-ways", BothWays)
        yield folder


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def settings(request, folder):
    return Settings(
        model=folder, device=request.param, dtype="float32", cache_mib=64, graph_max_tokens=512
    )


@pytest.fixture(scope="module")
def client(settings):
    with serve(settings) as client:
        yield client


def in_order(probabilities, asked):
    return [probabilities[option.id] for option in asked.options]


def assert_right(response, oracle, questions, text):
    for asked, answer in zip(questions, response.answers, strict=True):
        expected = oracle.lenses(asked, text)[-1]
        assert in_order(answer.probabilities, asked) == pytest.approx(expected, abs=1e-4)
        assert answer.confidence == pytest.approx(expected.max(), abs=1e-4)
        assert expected.max() > 1.2 * expected.min()  # So a wrong order would show.


@pytest.mark.parametrize("text", ["x", TREE, tree(4500)], ids=["short", "tree", "chunked"])
def test_answers_match_transformers(client, oracle, text):
    response = client.predict(ASKED, text=text, skip_cache=True)
    assert_right(response, oracle, ASKED, text)
    lengths = [len(ids) for asked in ASKED for ids, _ in oracle.rows(asked, text)]
    state = len(oracle.tokenizer.encode(f"Context:\n{text}"))
    assert response.usage.prompt_tokens == sum(lengths)
    assert response.usage.computed_tokens == sum(lengths) - 3 * state


def test_a_question_with_more_reads_than_a_step_takes_several(client, oracle):
    response = client.predict(MANY, text=TREE)
    assert len(response.executions) == 3 and response.usage.computed_tokens < 4096
    assert_right(response, oracle, MANY, TREE)


def test_requests_share_a_step_and_their_equal_segments(client, oracle):
    with subscribed(client, request_id_prefix="first") as stream:
        with held_engine(client) as send:
            texts = {"first": tree(70), "same": tree(70), "other": tree(90)}
            calls = [send(ASKED, text=text, request_id=name) for name, text in texts.items()]
        [step] = of_kind(through_decisions(stream), "step")
    first, same, other = (call.result().usage.computed_tokens for call in calls)
    assert same == 0 and step.step_report.rows == first + other
    for call, text in zip(calls, texts.values(), strict=True):
        assert_right(call.result(), oracle, ASKED, text)


def test_a_state_comes_from_the_cache(client, oracle, settings):
    text = tree(300)
    client.predict(ASKED[:1], text=text)
    cached, cold = (client.predict(ASKED[1:], text=text, skip_cache=skip) for skip in (False, True))
    assert cached.usage.computed_tokens < cold.usage.computed_tokens - 300
    assert_right(cached, oracle, ASKED[1:], text)
    assert settings.device == "cpu" or logits(cached) == logits(cold)


@pytest.mark.parametrize("questions", [ASKED, MANY + ASKED], ids=["one step", "several steps"])
def test_a_lens_goes_through_the_head_and_the_temperature(client, oracle, settings, questions):
    with subscribed(client, ["logit_lens", "decision"], layers=[1, 4]) as stream:
        response = client.predict(questions, text=TREE, capture={"kinds": ["logit_lens"]})
        streamed = through_decisions(stream)
    assert_numbered(streamed)
    for records, layers in ((response.records, range(5)), (streamed[:-1], [1, 4])):
        for asked in questions:
            own = [record for record in records if record.question_id == asked.id]
            assert [record.layer for record in own] == list(layers)
            ours = [in_order(record.logit_lens.probabilities, asked) for record in own]
            np.testing.assert_allclose(ours, oracle.lenses(asked, TREE)[layers], atol=1e-4)
    assert settings.device == "cpu" or logits(response) == logits(
        client.predict(questions, text=TREE)
    )


def test_hidden_states_cover_the_rows_that_are_read_or_all_rows(client, oracle):
    asked = ASKED[0]
    prompts = [(oracle.hidden(ids), reads) for ids, reads in oracle.rows(asked, TREE)]

    def records(rows):
        capture = {"kinds": ["hidden_state"], "layers": [4], "rows": rows}
        return client.predict([asked], text=TREE, capture=capture).records

    expected = [(read, hidden[4, read]) for hidden, reads in prompts for read in reads]
    for record, (read, values) in zip(records("answer"), expected, strict=True):
        assert (record.token_start, record.token_end) == (read, read + 1)
        np.testing.assert_allclose(to_numpy(record.tensor)[0], values, atol=1e-4)
    state, *segments = records("all")
    assert state.token_start == 0
    for record, (hidden, _) in zip(segments, prompts, strict=True):
        ours = np.concatenate([to_numpy(state.tensor), to_numpy(record.tensor)])
        np.testing.assert_allclose(ours, hidden[4], atol=1e-4)


@torch.no_grad()
def test_each_segment_has_an_attention_map_of_the_state(client, oracle):
    capture = {"kinds": ["attention_map"], "layers": [4]}
    records = client.predict(ASKED[:1], text=TREE, capture=capture).records
    for record, (ids, _) in zip(records, oracle.rows(ASKED[0], TREE), strict=True):
        with attending_with("eager", oracle.model):
            *_, weights = oracle.model(torch.tensor([ids]), output_attentions=True).attentions
        expected = weights[0, :, -1, : record.token_end].mean(0)
        np.testing.assert_allclose(to_numpy(record.tensor), expected, atol=1e-4)
        spans = zip(record.char_starts, record.char_ends, strict=True)
        assert "".join(TREE[start:end] for start, end in spans) == TREE


def test_sparse_attention_needs_no_preamble(client):
    assert client.server_info().limits.min_page_budget == 3
    dense, sparse = (client.predict(ASKED, text=tree(600), page_budget=n) for n in (0, 3))
    assert sparse.sparse_attention.page_budget == 3 and logits(sparse) != logits(dense)


def test_graphs_pass_the_gate_and_give_eagers_bits(settings, monkeypatch):
    if settings.device == "cpu":
        TapedCapturer().install(monkeypatch)
    questions = [*ASKED, question("Count", *map(str, range(40)))]  # They read 96 rows.
    with serve(settings) as graphed, serve(settings, graph=False) as eager:
        ours, expected = (each.predict(questions, text=TREE) for each in (graphed, eager))
        assert graphed.server_info().graphs.gate_failures == 0
    assert launches(ours) == ["whole"] and logits(ours) == logits(expected)


def test_the_engine_refuses_what_the_format_cannot_take(client):
    info = client.server_info()
    assert (info.format, list(info.models), info.limits.max_options) == ("both-ways", ["text"], 200)
    too_many = question("", *map(str, range(201)))
    assert (
        "the limit is 200 (max_options)" in refused(client.predict, [too_many], text="x").details()
    )
    assert (
        "is 5000 (max_prompt_tokens)" in refused(client.predict, ASKED, text=tree(5000)).details()
    )
    assert "for text only" in refused(client.predict, ASKED, image=png(64, 64)).details()


@pytest.mark.parametrize("marks", [(4, 2), (2, 2), (0,)])
def test_marks_that_name_no_tokens_in_order_are_an_error(folder, marks):
    tokenizer = Checkpoint(Settings(model=folder)).format.tokenizer
    with pytest.raises(ValueError, match="different tokens, in order"):
        tokenizer.encode([(MarkedText("123456", marks),)])


def test_the_reference_of_s1_verify_follows_the_format(folder, oracle):
    checkpoint = Checkpoint(Settings(model=folder))
    reference = Reference(checkpoint, "text", torch.device("cpu"), torch.float32)
    # Tokenized whole, this goal would merge with the label after it.
    questions = [*ASKED, question("Confirm add", "ress", "Go back")]
    request = Request.of(PredictRequest(questions=questions, text=TREE))
    for rows in (reference.one_at_a_time(request), reference.batched(request)):
        for asked, row in zip(questions, rows, strict=True):
            expected = oracle.lenses(asked, TREE)[-1]
            np.testing.assert_allclose(torch.tensor(row).softmax(0), expected, atol=1e-4)
