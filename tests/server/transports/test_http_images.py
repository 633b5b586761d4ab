"""Wherever a client puts an image, the model sees it or the client hears where images go."""

import base64
import io
import json
import urllib.parse

import pillow_heif
import pytest
from PIL import Image

from s1_client import Client
from s1_engine import Settings
from s1_server import LocalServer
from support.calls import refused
from support.http_calls import as_multipart, ask, probabilities, screenshot
from support.samples import QUESTIONS, encode, png, question
from support.stock import StockSmol, largest_gap

RED = Image.new("RGB", (64, 64), "red")
PNG = encode(RED)
BARE, URL = base64.b64encode(PNG).decode(), screenshot(PNG)["image"]
WEBP = base64.b64encode(encode(RED, "WEBP", lossless=True)).decode()
COLOUR = {
    "type": "choice",
    "instructions": "What colour is the screen?",
    "criteria": {"green": "Green", "red": "Red", "blue": "Blue"},
}
SDK_REFERENCE = f"<image:{'0f' * 16}>"


def heic(image):
    pillow_heif.from_pillow(image).save(file := io.BytesIO())
    return file.getvalue()


def body(state, asked=None, **others):
    questions = {"q": COLOUR | (asked or {})}
    return {"model": "jev-latest", "state": state, "questions": questions} | others


def asset(text=BARE, reference="<a>"):
    return {reference: {"type": "image", "format": "png", "data_base64": text}}


def with_parts(sent, *parts):
    return as_multipart([("request", json.dumps(sent).encode()), *parts])


@pytest.fixture(scope="module")
def url(server):
    return server.http_url


ALONE = {
    "a charset": body({"image": URL.replace(";", ";charset=utf-8;")}),
    "another type": body({"image": URL.replace("image/png", "application/octet-stream")}),
    "bare WebP": body({"image": WEBP}),
    "images": body("", images=[BARE]),
    "images, and an empty object": body({}, images=[BARE]),
    "images, as a data URL": body(None, images=[URL]),
    "an asset": body("<a>", assets=asset()),
    "an asset that is said to be a JPEG": body(
        "x", assets={"x": {"format": "jpg", "data_base64": BARE}}
    ),
}


@pytest.mark.parametrize("name", ALONE)
def test_an_image_alone_gets_one_answer_in_every_form(url, name):
    expected = probabilities(ask(url, body({"image": URL})))
    assert probabilities(ask(url, ALONE[name])) == expected
    assert probabilities(ask(url, body(screenshot(png(64, 64))))) != expected


def test_multipart_answers_as_json_does(url):
    other = png(90, 70)
    inline = asset() | asset(base64.b64encode(other).decode(), "<b>")
    claims = {"<a>": {"part": "one", "data_base64": "loses"}, "<b>": {"type": "image", "part": "2"}}
    data, headers = with_parts(body(["<b>", "<a>"], assets=claims), ("one", PNG), ("2", other))
    expected = probabilities(ask(url, body(["<b>", "<a>"], assets=inline)))
    assert probabilities(ask(url, data, **headers)) == expected
    assert probabilities(ask(url, body(["<a>", "<b>"], assets=inline))) != expected


def test_a_question_calls_an_image_what_the_state_does(url):
    def answer(first, second):
        asked = {"instructions": {"is": first}, "criteria": {"same": f"As {second}", "other": None}}
        assets = asset() | asset(WEBP, "<b>")
        return probabilities(ask(url, body("Old <a>, new <b>", asked, assets=assets)))

    assert answer("<b>", "<a>") == answer("image 2", "image 1") != answer("<a>", "<b>")


WHERE = "an image goes in `images` or `assets`"
STRAYS = {
    "a data URL as the state": ("state", body(URL)),
    "base64 as the state": ("state", body(WEBP)),
    "beside another key": ("state", body({"image": URL, "app": "Orders"})),
    "under another key": ("state", body({"screenshot": BARE})),
    "as a key": ("state", body({BARE: 1})),
    "within a sentence": ("state", body(f"See ![]({URL}) for more")),
    "on a line of its own": ("state", body({"note": f"See:\n{BARE}"})),
    "wrapped": ("state", body(base64.encodebytes(png(40, 40)).decode())),
    "safe for URLs": ("state", body(base64.urlsafe_b64encode(encode(RED, "JPEG")).decode())),
    "past the limit on text": ("state", body([screenshot(png(700, 700))])),
    "an SVG": (
        "state",
        body(screenshot(b"<svg xmlns='http://www.w3.org/2000/svg'/>", "svg+xml")["image"]),
    ),
    "as an array of bytes": ("state", body({"type": "Buffer", "data": list(PNG)})),
    "as a JavaScript Uint8Array": ("state", body({"shot": dict(enumerate(PNG))})),
    "as Python's bytes": ("state", body({"shot": str(PNG)})),
    "in hex": ("state", body({"shot": PNG.hex()})),
    "in a query string": ("state", body(f"img={urllib.parse.quote(URL, safe='')}")),
    "in JSON within a string": (
        "state",
        body("Got " + json.dumps(f"a\t{BARE}").replace("/", "\\/")),
    ),
    "before an ellipsis": ("state", body(f"See {BARE.rstrip('=')}...")),
    "another chat part": ("state", body([{"source": {"url": "http://a/b"}, "type": "image"}])),
    "a chat part in instructions": (
        "questions.q.instructions",
        body("x", {"instructions": [{"type": "image", "url": "http://a/b"}]}),
    ),
    "a chat part": ("state", body([{"type": "image_url", "image_url": {"url": URL}}])),
    "a chat part's URL": ("state", body([{"image_url": "http://a/b", "type": "image_url"}])),
    "a reference without its asset": ("state", body(f"See {SDK_REFERENCE}")),
    "in the instructions": ("questions.q.instructions", body("x", {"instructions": URL})),
    "in the criteria": ("questions.q.criteria", body("x", {"criteria": {"a": {"like": BARE}}})),
    "in a question's other key": ("questions.q.picture", body("x", {"picture": URL})),
    "in another key": ("attachments", body("x", attachments=[{"data": BARE}])),
    "in files": ("files", body("x", files=[URL])),
    "a URL in image": ("image", body("x", image="http://a/b.png")),
    **{f"{path} in image": ("image", body("x", image=path)) for path in ("a.heif", "A.HIF")},
    "in an asset's other key": (
        "assets.<a>",
        body("<a>", assets={"<a>": {"data_base64": BARE, "b": URL}}),
    ),
    **{
        f"a capture of {value!r}": ("state.image", body({"image": value}))
        for value in ("", "/tmp/screen.png", "C:\\shot.png", "logo", "nginx:1.25", "http://a/b.png")
    },
    **{
        f"a capture of {value!r}": ("state", body({"image": value}))
        for value in (None, False, 0, [], {"error": "timeout"})
    },
    "a failed capture beside images": ("state", body({"image": None}, images=[BARE])),
}


@pytest.mark.parametrize("name", STRAYS)
def test_an_image_anywhere_else_is_refused_with_where_it_goes(url, name):
    place, sent = STRAYS[name]
    reply = ask(url, sent)
    assert reply.status == 422 and reply.cause.startswith(f"{place}: ") and WHERE in reply.cause


@pytest.mark.parametrize(
    "state",
    [
        {"image": "nginx:1.25", "replicas": 2},
        {"image": None, "name": "web"},
        {"type": "image", "name": "Logo", "url": "http://a/b.png"},
        {"type": "image", "image": "nginx:1.25"},
        {"fields": [{"name": "avatar", "type": "image_url"}]},
        'Your API gives a 400 when I send "type": "image_url" to it.',
        f'img src="{URL[:100]}"',
        f"A PNG starts with iVBORw0KGgo in base64. Digest: {'ab12' * 16}",
        {"token": base64.b64encode(bytes(range(60))).decode(), "readings": list(range(200, 256))},
    ],
    ids=range(9),
)
def test_what_holds_no_picture_is_ordinary_text(url, state):
    assert ask(url, body(state, files=["a.py"])).status == 200


@pytest.mark.parametrize(
    ("cause", "sent"),
    [
        ("assets.<a>: is not mentioned in the state", body("x", assets=asset())),
        ("assets.<a>: is not mentioned", body("x", {"instructions": "<a>?"}, assets=asset())),
        (
            "q.criteria: mention an image in a name",
            body("<a>", {"criteria": {"<a>": ""}}, assets=asset()),
        ),
        ("state: the state has 5 images; the limit is 4", body("<a>" * 5, assets=asset())),
        ("images: the state has 5 images; the limit is 4", body("x", images=[BARE] * 5)),
        ("images.1: is damaged", body("x", images=[BARE, BARE[:80]])),
        ("assets.<a>: is damaged", body("<a>", images=[BARE], assets=asset(BARE[:80]))),
        ("images.0: is a URL, and the server fetches none", body("x", images=["http://a/b.png"])),
        ("images.0: must be a string", body("x", images=[{"url": URL}])),
        ("images.0: is empty", body("x", images=[""])),
        ("images: must be an array", body("x", images=BARE)),
        ("assets: must be an object", body("x", assets=[BARE])),
        ("assets.<a>: must be like", body("<a>", assets={"<a>": BARE})),
        ("assets.<a>.data_base64: is not base64", body("<a>", assets=asset("*"))),
        ("assets.<a>.part: must name a part", body("<a>", assets={"<a>": {"part": "none"}})),
        ("assets. : must be up to 256", body("a b", assets=asset(reference=" "))),
        ("assets.: has an empty reference", body("a b", assets=asset(reference=""))),
        ("state: has a key twice", body({"<a>": 1, "the image": 2}, assets=asset())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_image(url, cause, sent):
    reply = ask(url, sent)
    assert reply.status == 422 and cause in reply.cause


def test_a_multipart_body_loses_no_part(url):
    sent = body("<a>", assets={"<a>": {"part": "one"}})
    whole, headers = with_parts(sent, ("one", PNG))
    for status, cause, data in [
        (422, "must name each file", with_parts(sent, ("one", PNG), ("two", PNG))[0]),
        (400, "two parts of one name", with_parts(sent, ("one", PNG), ("one", PNG))[0]),
        (400, 'no part named "request"', as_multipart([("one", PNG)])[0]),
        (400, "not valid multipart", whole[:-30]),
        (400, "not valid multipart", with_parts(sent, *((n, b"") for n in range(100)))[0]),
    ]:
        reply = ask(url, data, **headers)
        assert reply.status == status and cause in reply.cause
    assert ask(url, whole, Content_Type='multipart/form-data; boundary="\xff"').status == 400


def test_grpc_reads_no_image_as_text_either(server):
    with Client(server.address) as client:
        for field, state in [
            ("text", {"text": f"See {URL}"}),
            ("state_json", {"state": {"photo": BARE}}),
            ("state_json", {"state": {"image": None}}),
        ]:
            cause = refused(client.predict, QUESTIONS, **state).details()
            assert cause.startswith(f"{field}: ") and WHERE in cause
        cause = refused(client.predict, QUESTIONS, images=[PNG, PNG[:60]]).details()
        assert cause.startswith("images[1]: is damaged")


def test_cua_takes_one_image_and_no_text_beside_it(tiny):
    with LocalServer(tiny, http_port=0) as server:
        url = server.http_url
        expected = probabilities(ask(url, body({"image": URL})))
        for state in ("<a>", ["<a>"], {"image": "<a>"}):
            assert probabilities(ask(url, body(state, assets=asset()))) == expected
        for sent in (body("Look", images=[BARE]), body({"a": "<a>", "b": 1}, assets=asset())):
            assert "takes no text beside an image" in ask(url, sent).cause
        assert "the limit is 1 (max_images)" in ask(url, body("", images=[BARE] * 2)).cause


def test_a_server_for_text_drops_no_image(decider):
    settings = Settings(model=decider.model, device="cpu", modality="text")
    with LocalServer(settings, http_port=0) as server:
        for sent in (body("x", images=[BARE]), body({"image": URL}), body("<a>", assets=asset())):
            assert "was started for text only" in ask(server.http_url, sent).cause


@pytest.fixture(scope="module")
def trained():
    with LocalServer(Settings(model="smolvlm", device="cpu"), http_port=0) as server:
        yield server


RED_FORMS = ALONE | {
    "Cua-S1's": body({"image": URL}),
    "images beside text": body("The screenshot is attached.", images=[BARE]),
    "AVIF": body(screenshot(encode(RED, "AVIF"), "avif")),
    "HEIC": body(screenshot(heic(RED), "heic")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RED_FORMS)
def test_to_trained_weights_a_red_picture_is_red(trained, name):
    [answer] = ask(trained.http_url, RED_FORMS[name]).json["answers"].values()
    assert answer["choice"] == "red" and answer["probabilities"]["red"] > 0.9
    assert answer["confidence"] == pytest.approx((3 * answer["probabilities"]["red"] - 1) / 2)


@pytest.mark.slow
def test_smolvlm_matches_transformers_on_several_images_and_text(trained):
    files, asked = [PNG, png(90, 70)], question("Which is plain?", "The first", "The second")
    with Client(trained.address) as client:
        assert largest_gap(client, StockSmol(), [asked], images=files, text="Two pictures.") < 1e-4
