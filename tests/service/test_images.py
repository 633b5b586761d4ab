"""However a picture is stored, it gets the answer of its plain RGB twin."""

import grpc
import numpy as np
import pytest
from PIL import Image

from s1.v1.decision_pb2 import PredictRequest
from s1.v1.decision_pb2_grpc import DecisionServiceStub
from support.samples import QUESTIONS, encode, logits, noise

PICTURE = noise(70, 50)
WHITE = Image.new("RGB", PICTURE.size, "white")
GREY = PICTURE.convert("L")
STORED_AS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


@pytest.fixture
def assert_twins(client):
    def check(data, twin):
        ours, plain = (
            client.predict(QUESTIONS[:1], image=d) for d in (data, encode(twin.convert("RGB")))
        )
        assert (logits(ours), ours.image_sent) == (logits(plain), plain.image_sent)

    return check


@pytest.mark.parametrize(
    ("format", "options"), [("BMP", {}), ("TIFF", {}), ("WEBP", {"lossless": True}), ("GIF", {})]
)
def test_formats(assert_twins, format, options):
    indexed = PICTURE.quantize(64)
    assert_twins(encode(indexed, format, **options), indexed)


def test_a_progressive_jpeg(client):
    files = [encode(PICTURE, "JPEG", progressive=flag) for flag in (False, True)]
    baseline, progressive = (logits(client.predict(QUESTIONS[:1], image=file)) for file in files)
    assert baseline == progressive


@pytest.mark.parametrize("colours", [PICTURE, GREY], ids=["RGBA", "LA"])
def test_alpha_is_flattened_on_white(assert_twins, colours):
    alpha = noise(70, 50, seed=1).convert("L")
    translucent = colours.copy()
    translucent.putalpha(alpha)
    assert_twins(encode(translucent), Image.composite(colours.convert("RGB"), WHITE, alpha))


@pytest.mark.parametrize("mode", ["P", "L", "RGB"])
def test_a_transparent_colour_is_white(assert_twins, mode):
    image = PICTURE.quantize(4).convert(mode)
    key = image.getpixel((0, 0))
    hidden = (np.array(image).reshape(50, 70, -1) == key).all(-1)
    twin = Image.composite(WHITE, image.convert("RGB"), Image.fromarray(hidden))
    assert_twins(encode(image, transparency=key), twin)


def test_other_depths_and_colour_spaces(assert_twins):
    assert_twins(encode(Image.fromarray(np.array(GREY, np.uint16) * 257)), GREY)
    assert_twins(encode(GREY.convert("1")), GREY.convert("1"))
    assert_twins(encode(PICTURE.convert("CMYK"), "TIFF"), PICTURE)


@pytest.mark.parametrize(("orientation", "stored"), STORED_AS.items())
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_exif_orientations(assert_twins, format, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_twins(encode(PICTURE.transpose(Image.Transpose[stored]), format, exif=exif), PICTURE)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"image": bytes(11), "rgb_size": (2, 2)}, "image, rgb_size: 2x2 RGB pixels are 12 bytes"),
        ({"image": bytes(3), "rgb_size": (-1, -1)}, "rgb_size: is -1x-1"),
        ({"image": bytes(3), "rgb_size": (0, 0)}, "rgb_size: is 0x0"),
        ({"image": bytes(603), "rgb_size": (201, 1)}, "image: is 201x1; the limit on aspect"),
        ({"image": bytes(3), "rgb_size": (9000, 9000)}, "image: is 9000x9000 pixels"),
        ({"text": "x", "rgb_size": (1, 1)}, "rgb_size: is set, but image is not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bare_pixels_must_fit_their_size(address, fields, cause):
    width, height = fields["rgb_size"]
    size = {"rgb_size": {"width": width, "height": height}}
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as raised:
        DecisionServiceStub(channel).Predict(PredictRequest(questions=QUESTIONS, **fields | size))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert raised.value.details().startswith(cause)


def test_a_4k_screenshot_of_10_mib_is_scaled_down_and_says_so(client):
    screen = Image.new("RGB", (3840, 2160))
    screen.paste(noise(2000, 1800))
    data = encode(screen, compress_level=1)
    assert len(data) > 10 << 20
    response = client.predict(QUESTIONS[:1], image=data)
    assert (response.image_sent.width, response.image_sent.height) == (3840, 2160)
    assert (response.image_seen.width, response.image_seen.height) == (1920, 1056)
