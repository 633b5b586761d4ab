"""Predict and GetServerInfo as a client sees them."""

import asyncio
import base64
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from PIL import Image

from s1_client import AsyncClient, Client, Option, PredictRequest, Question
from s1_engine.inputs import images
from s1_engine.runner.decoder_passes import DecoderPasses
from s1_engine.runner.model_runner import ModelRunner
from s1_kernels import ops
from s1_server import LocalServer
from support.calls import refused
from support.samples import (
    QUESTIONS,
    TREE,
    encode,
    launches,
    logits,
    noise,
    png,
    question,
    serve,
    tree,
)
from support.stock import cua_prompt
from support.waiting import blocked

IMAGE = png(320, 240)
ONE = QUESTIONS[:1]


def refusal(client, questions=ONE, **screen):
    with pytest.raises(grpc.RpcError) as raised:
        client.predict(questions, **screen)
    return raised.value.code(), raised.value.details()


def test_a_response_describes_itself(client):
    response = client.predict(QUESTIONS, image=IMAGE, request_id="mine")
    assert (response.request_id, response.model) == ("mine", "adapters:multimodal")
    assert [answer.question_id for answer in response.answers] == [q.id for q in QUESTIONS]
    for answer in response.answers:
        assert sum(answer.probabilities.values()) == pytest.approx(1)
        assert answer.choice == max(answer.probabilities, key=answer.probabilities.get)
    assert (response.image_sent.height, response.image_seen.height) == (240, 256)
    assert response.executions[0].layout == "vision/128"
    assert launches(response) == ["no_cuda"] * 2
    timing = response.timing
    assert 0 < timing.prepare_ms + timing.queue_ms + timing.model_ms <= timing.total_ms

    first, second = (client.predict(ONE, text=TREE) for _ in range(2))
    assert first.model == "adapters:text" and not first.HasField("image_seen")
    assert "" != first.request_id != second.request_id


def test_what_questions_share_is_computed_once(client, stock, monkeypatch):
    rows, load = [], DecoderPasses.load

    def counting(passes, planned):
        rows.append(sum(piece.length for piece in planned.step))
        load(passes, planned)

    monkeypatch.setattr(DecoderPasses, "load", counting)
    twin = Question(id="twin", goal=ONE[0].goal, options=ONE[0].options)
    for option in twin.options:
        option.id += "'"
    response = client.predict([*QUESTIONS, twin], image=IMAGE)

    prompts = [stock.tokenizer.encode(cua_prompt(asked, 80)) for asked in QUESTIONS]
    preamble = prompts[0].index(stock.tokenizer.convert_tokens_to_ids("<|image_pad|>"))
    assert response.usage.prompt_tokens == sum(map(len, prompts)) + len(prompts[0])
    computed = 81 + sum(len(prompt) - preamble - 81 for prompt in prompts)
    assert rows == [response.usage.computed_tokens] == [computed]
    assert response.answers[3].logits["o1'"] == response.answers[0].logits["o1"]


def test_a_tree_is_shared_by_the_questions_that_have_one_goal(client):
    def computed(*goals):
        questions = [question(goal, str(n), id=str(n)) for n, goal in enumerate(goals)]
        return client.predict(questions, text=tree(1000)).usage.computed_tokens // 1000

    assert (computed("a", "a", "a"), computed("a", "b", "a")) == (1, 2)


def frames():
    return encode(noise(9, 9), "GIF", save_all=True, append_images=[noise(9, 9, seed=1)])


def with_options(*ids):
    return [*ONE, Question(id="q", options=[Option(id=id) for id in ids])]


MALFORMED = {
    "no screen": ({}, "image, text: both are empty"),
    "two screens": ({"image": IMAGE, "text": "x"}, "image, text: both are set"),
    "no questions": ({"questions": [], "text": "x"}, "questions: is empty"),
    "257 questions": (
        {"questions": ONE * 257, "text": "x"},
        "questions: has 257 entries; the limit is 256",
    ),
    "a repeated question id": ({"questions": ONE * 2, "text": "x"}, "questions[1].id: repeats"),
    "no question id": (
        {"questions": [{"options": [{"id": "a"}]}], "text": "x"},
        "questions[0].id: is empty",
    ),
    "no options": ({"questions": with_options(), "text": "x"}, "questions[1].options: is empty"),
    "27 options": (
        {"questions": with_options(*map(str, range(27))), "text": "x"},
        "questions[1].options: has 27",
    ),
    "no option id": (
        {"questions": with_options("a", ""), "text": "x"},
        "questions[1].options[1].id: is empty",
    ),
    "a repeated option id": (
        {"questions": with_options("a", "a"), "text": "x"},
        "questions[1].options[1].id: repeats",
    ),
    "too much text": ({"text": "é" * 600_000}, "text, questions, request_id: 12"),
    "a huge id": ({"text": "x", "request_id": "7" * (5 << 20)}, "text, questions, request_id: 52"),
    "a long tree under many goals": (
        {"text": "x" * 500_000, "questions": [question(str(n), "a") for n in range(9)]},
        "text, app, task_family: come to 4500000 bytes",
    ),
    "too many tokens": ({"text": tree(66_000)}, "text, questions[0]: make a prompt of 66"),
    "half a PNG": ({"image": IMAGE[: len(IMAGE) // 2]}, "image: is damaged or cut short"),
    "not an image": ({"image": b"%PDF-1.7"}, "image: is damaged, or in none of the formats"),
    "another format": (
        {"image": encode(noise(9, 9), "PPM")},
        "image: is damaged, or in none of the formats",
    ),
    "base64": ({"image": base64.b64encode(IMAGE)}, "image: holds base64"),
    "a path": ({"image": b"C:\\shots\\screen.PNG"}, "image: holds a file name"),
    "several frames": ({"image": frames()}, "image: has several frames"),
    "a sliver": ({"image": png(402, 2)}, "image: is 402x2; the limit on aspect ratio is 200"),
    "144 megapixels": (
        {"image": encode(Image.new("1", (12_000, 12_000)))},
        "image: is 12000x12000 pixels",
    ),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_request_is_told_the_field_and_the_cause(client, name):
    fields, start = MALFORMED[name]
    code, details = refusal(client, **fields)
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert details.startswith(start)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_malformed_requests_harm_no_other(client):
    screens = [png(64, 64, seed) for seed in range(len(MALFORMED))]
    alone = [logits(client.predict(ONE, image=screen)) for screen in screens]
    with ThreadPoolExecutor(32) as pool:
        pairs = [
            (pool.submit(refusal, client, **fields), pool.submit(client.predict, ONE, image=screen))
            for (fields, _), screen in zip(MALFORMED.values(), screens, strict=True)
        ]
    assert {bad.result()[0] for bad, _ in pairs} == {grpc.StatusCode.INVALID_ARGUMENT}
    assert [logits(good.result()) for _, good in pairs] == alone


def test_a_step_that_fails_costs_only_its_request(client, monkeypatch):
    before = logits(client.predict(ONE, text=TREE))
    with monkeypatch.context() as patch:
        patch.setattr(ops, "add_norm", lambda *_: 1 / 0)
        for _ in range(20):  # More than the pool has slots, were they leaked.
            assert refusal(client, text=TREE) == (
                grpc.StatusCode.INTERNAL,
                "ZeroDivisionError: division by zero",
            )
    assert logits(client.predict(ONE, text=TREE)) == before


def test_a_modality_that_is_not_loaded_is_refused(tiny):
    with serve(tiny, modality="text") as client:
        assert refusal(client, image=IMAGE)[1] == "image: this server was started for text only"
        assert dict(client.server_info().models) == {"text": "adapters:text"}


@pytest.mark.parametrize(("owner", "name"), [(images, "decode"), (ModelRunner, "run")])
def test_heavy_work_leaves_the_event_loop_free(client, monkeypatch, owner, name):
    entered, release = blocked(monkeypatch, owner, name)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(client.predict, ONE, image=IMAGE)
        assert entered.wait(60)
        try:
            assert client.server_info(timeout=30).device == "cpu"
        finally:
            release.set()
        assert slow.result().answers


def test_leaving_the_local_server_finishes_requests_and_frees_the_port(tiny, monkeypatch):
    entered, release = blocked(monkeypatch, ModelRunner, "run")
    with ThreadPoolExecutor() as pool:
        with LocalServer(dataclasses.replace(tiny, modality="text")) as server:
            client = Client(server.address)
            call = pool.submit(client.predict, ONE, text=TREE)
            assert entered.wait(60)
            threading.Timer(0.5, release.set).start()
        assert call.result().answers
    assert refusal(client, text=TREE)[0] == grpc.StatusCode.UNAVAILABLE


def test_server_info(client):
    info = client.server_info()
    assert dict(info.models) == {"image": "adapters:multimodal", "text": "adapters:text"}
    assert (info.device, info.dtype, info.random_weights) == ("cpu", "float32", False)
    assert (info.limits.max_options, info.limits.max_pixels) == (26, 2_097_152)
    client.predict(ONE, text=TREE)
    assert (
        client.server_info().graphs.eager_runs["no_cuda"] == info.graphs.eager_runs["no_cuda"] + 1
    )


def test_both_clients_take_bytes_a_path_a_pil_image_or_an_array(client, address, tmp_path):
    path = tmp_path / "screen.png"
    path.write_bytes(IMAGE)
    images = [bytearray(IMAGE), path, str(path), Image.open(path), noise(320, 240).convert("CMYK")]
    images += [np.asarray(noise(320, 240)), np.asfortranarray(noise(320, 240))]
    as_dict = [{"id": "q", "goal": "Go", "options": [{"id": "Back"}, {"id": "Next"}]}]
    expected = [logits(client.predict(as_dict, image=IMAGE))] * len(images)

    async def ask_all():
        async with AsyncClient(address) as client:
            assert (await client.server_info()).device == "cpu"
            return await asyncio.gather(*(client.predict(as_dict, image=i) for i in images))

    assert [logits(client.predict(as_dict, image=image)) for image in images] == expected
    assert list(map(logits, asyncio.run(ask_all()))) == expected
    for array in (np.zeros((9, 9, 4), np.uint8), np.zeros((9, 9, 3)), np.zeros((9, 9), np.uint8)):
        with pytest.raises(ValueError, match=r"must be uint8 \[height, width, 3\]"):
            client.predict(as_dict, image=array)
    with pytest.raises(TypeError, match="not int"):
        client.predict(as_dict, image=3)
    with pytest.raises(ValueError, match="mode I,"):
        client.predict(as_dict, image=Image.new("I", (9, 9), 300))


def test_a_form_is_read_element_by_element(client, stock):
    actions = [("name", "Name", "fill"), ("cell", "", "skip"), ("name", "Name", "skip")]
    options = [
        Option(id=f"o{n}", element_id=element, label=label, role="Edit", action=action)
        for n, (element, label, action) in enumerate(actions)
    ]
    asked = Question(id="form", goal="Fill in the form", options=options)
    [(name, cell)] = (answer.elements for answer in client.predict([asked], text=TREE).answers)
    prompt = cua_prompt(asked, text=TREE).replace('"o1"', '""')  # Training left such a label empty.
    expected = stock.letter_logits(stock.tokenizer.encode(prompt))[[0, 2]].softmax(0).tolist()
    assert [name.probabilities[id] for id in ("o0", "o2")] == pytest.approx(expected, abs=1e-4)
    assert (cell.element_id, cell.choice, cell.confidence) == ("cell", "o1", 1)


@pytest.mark.parametrize(
    ("asked", "state", "cause"),
    [
        ({"type": "box"}, {}, 'questions[0].type: must be "choice", "noul" or "score"'),
        ({"type": "noul"}, {}, 'questions[0].options: of a noul may only be "true" and "false"'),
        ({"type": "noul", "goal": "", "options": []}, {}, "questions[0].goal: is empty, and"),
        (
            {"type": "score", "options": [{"id": "a", "element_id": "e"}]},
            {},
            "questions[0].options: have an element_id",
        ),
        ({}, {"state_json": "[1]"}, "text, state_json: both are set"),
        ({}, {"text": "", "state_json": "{"}, "state_json: is not valid JSON"),
        (
            {},
            {"text": "", "state_json": "7"},
            "state_json: must be a string, an object or an array",
        ),
        ({}, {"text": "", "state_json": " " * (1 << 20) + "[]"}, "state_json: 1048578 bytes"),
        ({}, {"text": "", "images": [{}]}, "images[0]: is empty"),
        (
            {},
            {"images": [{"data": b"x"}] * 400_000},
            "images: the state has 400000 images; the limit is 1",
        ),
        (
            {},
            {"text": "", "images": [{"data": b"x", "rgb_size": {}}]},
            "images[0].rgb_size: is 0x0",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_type_or_state_is_refused_by_its_field(client, asked, state, cause):
    questions = [{"id": "q", "goal": "Go", "options": [{"id": "a"}]} | asked]
    request = PredictRequest(**{"questions": questions, "text": "x"} | state)
    assert refused(client.send, request).details().startswith(cause)
