"""Sparse attention, through a real server.

The oracle is stock Transformers + PEFT with an attention function that masks pages by the
documented rule, worked out row by row in fp64.
"""

import dataclasses
import itertools

import grpc
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from s1.v1.decision_pb2 import PageScorer
from s1_client import to_numpy
from s1_engine.scheduler.segments import Job
from support.records import subscribed, through_decisions
from support.samples import QUESTIONS, TREE, launches, logits, png, question, serve, tree
from support.stock import attending_with, cua_prompt
from support.taped import TapedCapturer

PAGE = 64
TEXT = tree(1300)
each_scorer = pytest.mark.parametrize("scorer", ["mean_key", "quest"])


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def fp32(request, tiny):
    with serve(tiny, device=request.param, dtype="float32", graph=False) as client:
        yield client


def pages_of(stock, asked, text):
    """The prompt's pages, as slices of its tokens. Then the preamble's and the question's count."""
    prompt = cua_prompt(asked, text=text)
    ends = prompt.index("user\n") + len("user\n"), prompt.index("Options:"), len(prompt)
    cuts = [0, *(len(stock.tokenizer.encode(prompt[:end])) for end in ends)]
    pages = [
        slice(start, min(start + PAGE, end))
        for first, end in itertools.pairwise(cuts)
        for start in range(first, end, PAGE)
    ]
    return pages, -(-cuts[1] // PAGE), -((cuts[2] - cuts[3]) // PAGE)


def page_scores(queries, pages, scorer):
    """`queries` [group, rows, dim] against a list of pages [keys, dim]."""
    if scorer == "quest":
        bounds = [torch.maximum(queries * k.amax(0), queries * k.amin(0)).sum(2) for k in pages]
        return torch.stack(bounds).mean(2).amax(1)
    scores = torch.stack([queries @ keys.mean(0) for keys in pages]).mean(2)
    return (scores * queries.shape[2] ** -0.5).softmax(0).amax(1)


def sparse_oracle(stock, asked, text, budget, scorer, dense_questions):
    """The logits, and by layer the last row's attention weights."""
    pages, in_preamble, in_question = pages_of(stock, asked, text)
    first, weights = in_preamble + 1, {}
    nearest = max(2, (budget - first) // 4)
    past_budget = range(budget, len(pages) - in_question * dense_questions)

    def attend(module, query, key, value, attention_mask, **_):
        groups, keys = query[0].unflatten(0, (key.shape[1], -1)).double(), key[0].double()
        visible = torch.ones(len(keys), key.shape[2], key.shape[2], dtype=torch.bool).tril()
        for head, own in itertools.product(range(len(keys)), past_budget):
            others = pages[first : own + 1 - nearest]
            scores = page_scores(
                groups[head, :, pages[own]], [keys[head, p] for p in others], scorer
            )
            for loser in scores.argsort(descending=True)[budget - first - nearest :]:
                visible[head, pages[own], others[loser]] = False
        visible = visible.repeat_interleave(groups.shape[1], 0)
        last = (groups[:, :, -1] @ keys.mT).flatten(0, 1) * query.shape[3] ** -0.5
        weights[module.layer_idx] = last.where(visible[:, -1], -torch.inf).softmax(1).mean(0)
        out = F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register("masked_pages", attend)
    with attending_with("masked_pages", stock.model("text")):
        return stock.logits(asked, text=text).tolist(), weights


@each_scorer
@pytest.mark.parametrize(
    ("above_least", "dense_questions"), [(0, False), (3, False), (11, False), (3, True)]
)
def test_answers_and_maps_are_those_of_attention_masked_by_the_rule(
    fp32, stock, scorer, above_least, dense_questions
):
    budget = fp32.server_info().limits.min_page_budget + above_least
    sparsity = {"page_budget": budget, "page_scorer": scorer, "dense_questions": dense_questions}
    capture = {"kinds": ["attention_map"]}
    response = fp32.predict(QUESTIONS[1:], text=TEXT, capture=capture, **sparsity)
    dense = logits(fp32.predict(QUESTIONS[1:], text=TEXT))
    for asked, ours, exact in zip(QUESTIONS[1:], logits(response), dense, strict=True):
        expected, weights = sparse_oracle(stock, asked, TEXT, *sparsity.values())
        assert [ours[option.id] for option in asked.options] == pytest.approx(expected, abs=1e-4)
        assert ours != pytest.approx(exact, abs=1e-3)
        maps = [record for record in response.records if record.question_id == asked.id]
        assert [record.layer for record in maps] == list(weights)
        for record in maps:
            truth = weights[record.layer][record.token_start : record.token_end]
            np.testing.assert_allclose(to_numpy(record.tensor), truth, rtol=1e-3)


@each_scorer
@pytest.mark.parametrize(
    "screen", [{"text": TEXT}, {"image": png(900, 700)}], ids=["text", "image"]
)
def test_a_budget_that_covers_every_page_is_bit_equal_to_dense(fp32, scorer, screen, monkeypatch):
    def ask(budget):
        sparsity = {"page_budget": budget, "page_scorer": scorer, "dense_questions": False}
        return fp32.predict(QUESTIONS, **sparsity, **screen)

    dense = fp32.predict(QUESTIONS, **screen)
    pages = ask(8).sparse_attention.exact_page_budget
    for covered in map(ask, (pages, 2**31 - 1)):
        assert logits(covered) == logits(dense) and not covered.HasField("sparse_attention")
        assert launches(covered) == launches(dense)

    # One page less leaves only the longest question short, but all take the sparse path.
    short = ask(pages - 1)
    assert launches(short)[-1] == "sparse_attention"
    assert [a == b for a, b in zip(logits(short), logits(dense), strict=True)] == [
        True,
        True,
        False,
    ]

    monkeypatch.setattr(Job, "exact_page_budget", lambda *_: pages + 1)  # No short cut to dense.
    forced = ask(pages)
    assert launches(forced)[-1] == "sparse_attention" and logits(forced) == logits(dense)


@pytest.mark.parametrize(
    ("scorer", "dense_questions"), [("mean_key", False), ("quest", False), ("mean_key", True)]
)
def test_an_answer_depends_on_no_other_question_and_no_earlier_request(
    fp32, scorer, dense_questions
):
    def ask(questions, **sparsity):
        return logits(fp32.predict(questions, text=TEXT, **sparsity))

    asked = QUESTIONS[0]
    sparsity = {"page_budget": 9, "page_scorer": scorer, "dense_questions": dense_questions}
    tolerance = 1e-5 if fp32.server_info().device == "cpu" else 0
    [dense], [alone] = ask([asked]), ask([asked], **sparsity)
    same_goal = question(asked.goal, "x" * 300, id="same goal")
    # The other states fill a step, so that this one's is cut in two.
    for before in ([same_goal], [question(f"Goal {n}", "y") for n in range(5)]):
        *_, packed, _ = ask([*before, asked, question(asked.goal, "z", id="last")], **sparsity)
        assert packed == pytest.approx(alone, abs=tolerance, rel=0)
    assert ask([asked]) == [dense] != [alone] == ask([asked], **sparsity)


def test_a_bare_page_budget_keeps_questions_dense(client):
    bare, unset, dense, sparse = (
        client.predict(QUESTIONS, text=TEXT, page_budget=9, **choice)
        for choice in ({}, *({"dense_questions": value} for value in (None, True, False)))
    )
    assert logits(bare) == logits(unset) == logits(dense) != logits(sparse)
    assert bare.sparse_attention == dense.sparse_attention and bare.sparse_attention.dense_questions


def test_the_response_and_the_decision_say_what_was_used(client, stock):
    with subscribed(client) as stream:
        response = client.predict(QUESTIONS, text=TEXT, page_budget=10, dense_questions=False)
        step, *_, decision = through_decisions(stream)
    used = response.sparse_attention
    assert (used.page_budget, used.page_scorer) == (10, PageScorer.PAGE_SCORER_MEAN_KEY)
    pages, _, in_question = pages_of(stock, QUESTIONS[2], TEXT)
    assert (used.dense_questions, used.exact_page_budget) == (False, len(pages))
    assert decision.decision.sparse_attention == used
    assert step.step_report.execution == response.executions[0]
    assert not client.predict(QUESTIONS, text=TREE).HasField("sparse_attention")

    in_screen, fields = len(pages) - in_question, {"text": TEXT, "dense_questions": True}
    short, covered = (
        client.predict(QUESTIONS[2:], page_budget=budget, **fields)
        for budget in (in_screen - 1, in_screen)
    )
    assert short.sparse_attention.dense_questions and not covered.HasField("sparse_attention")
    assert short.sparse_attention.exact_page_budget == in_screen


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sparse_step_neither_replays_nor_disturbs_a_dense_graph(tiny, device, monkeypatch):
    if device == "cpu":
        TapedCapturer().install(monkeypatch)
    settings = dataclasses.replace(tiny, device=device, modality="text", graph_max_tokens=512)
    with serve(settings) as client:
        captures, least = client.server_info().graphs.captures, client.server_info().limits
        dense, sparse, again = (
            client.predict(QUESTIONS[:1], text=tree(380), page_budget=budget, dense_questions=False)
            for budget in (None, least.min_page_budget, None)
        )
        graphs = client.server_info().graphs
    assert launches(dense) + launches(sparse) == ["whole", "sparse_attention"]
    assert logits(dense) == logits(again) != logits(sparse)
    assert (graphs.captures, dict(graphs.eager_runs)) == (captures, {"sparse_attention": 1})


@pytest.mark.parametrize(
    ("sparsity", "message"),
    [
        ({"page_budget": 3}, r"page_budget: is 3; it must be at least \d"),
        ({"page_budget": -8}, "page_budget: is -8"),
        ({"page_scorer": "quest"}, "page_scorer: is set, but page_budget is not"),
        ({"page_budget": 9, "page_scorer": 7}, "page_scorer: 7 is not a scorer"),
    ],
)
def test_refusals(client, sparsity, message):
    with pytest.raises(grpc.RpcError, match=message) as refusal:
        client.predict(QUESTIONS, text=TREE, **sparsity)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
