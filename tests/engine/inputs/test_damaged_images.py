"""A damaged file gets an answer or a clear refusal, and leaves no mark on the server or its log."""

import random

import grpc
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from s1_client import Client
from support import image_files
from support.calls import SERVING, health
from support.image_files import FORMS, PICTURE, chunk
from support.processes import running
from support.samples import QUESTIONS, encode, logits

ONE = QUESTIONS[1:2]
FILES = {format: [data for data, _ in forms.values()] for format, forms in FORMS.items()}
for format in ("PNG", "JPEG", "WEBP"):
    FILES[format].insert(0, encode(PICTURE, format, exif=b"Exif\0\0" + image_files.exif(6)))
FIELDS = [b"\0", b"\xff", b"\0\0", b"\0\1", b"\1\0", b"\xff\xff", bytes(4), b"\xff" * 4]
FIELDS += [b"\x7f\xff\xff\xff", b"\0\0\0\x80"]


@st.composite
def damaged(draw, format):
    data = bytearray(draw(st.sampled_from(FILES[format])))
    for _ in range(draw(st.integers(1, 3))):
        last = len(data) - 1
        # Headers stand at the start, and a TIFF's often at the end.
        near = st.integers(0, min(last, 160))
        place = draw(st.integers(0, last) | near | near.map(last.__sub__))
        match draw(st.sampled_from(["flip", "field", "splice", "drop", "cut"])):
            case "flip":
                data[place] ^= draw(st.integers(1, 255))
            case "field":
                field = draw(st.sampled_from(FIELDS))
                data[place : place + len(field)] = field
            case "splice":
                other = draw(st.sampled_from(FILES[format]))
                data[place:place] = other[draw(st.integers(0, len(other))) :][:200]
            case "drop":
                del data[place + 1 : place + draw(st.integers(2, 40))]
            case "cut":
                del data[place + 1 :]
    return bytes(data)


def chunks_of(png):
    start = 8
    while start + 12 <= len(png):
        end = start + 8 + int.from_bytes(png[start : start + 4])
        yield png[start + 4 : start + 8], png[start + 8 : end]
        start = end + 4


def repaired(chunks):
    return image_files.png_of_chunks(chunk(kind, body) for kind, body in chunks)


@st.composite
def spliced_png(draw):
    chunks, others = (list(chunks_of(draw(st.sampled_from(FILES["PNG"])))) for _ in range(2))
    place = draw(st.integers(0, len(chunks)))
    chunks[place : place + draw(st.integers(0, 1))] = [draw(st.sampled_from(others))]
    return repaired(chunks)


DAMAGE = {format: damaged(format) for format in FILES}
DAMAGE["PNG with right checksums"] = damaged("PNG").map(chunks_of).map(repaired)
DAMAGE["PNG with another's chunk"] = spliced_png()


def is_answered(client, data):
    try:
        [answer] = client.predict(ONE, image=data).answers
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error.details()
        message = error.details()
        assert message.startswith("image: ") and len(message) < 160
        assert message.isascii() and message.isprintable()
        return False
    assert sum(answer.probabilities.values()) == pytest.approx(1)
    return True


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_answered_or_refused_and_the_server_stays_well(client, address, kind):
    before, outcomes = logits(client.predict(ONE, image=FILES["PNG"][0])), set()

    @settings(
        max_examples=100,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(DAMAGE[kind])
    def send(data):
        outcomes.add(is_answered(client, data))

    send()
    assert outcomes == {True, False}
    assert logits(client.predict(ONE, image=FILES["PNG"][0])) == before
    with grpc.insecure_channel(address) as channel:
        assert health(channel) == SERVING


@pytest.mark.slow
def test_damaged_files_put_nothing_in_the_servers_log(tiny):
    draw, forged = random.Random(0), b"\nERROR forged\x1b[2J\n"
    files = [image_files.png(image_files.RGB, before=chunk(b"acTL", bytes(8)))]
    for format, originals in FILES.items():
        for data in draw.choices(originals, k=150 if format == "TIFF" else 10):
            place = draw.randrange(len(data))
            files.append(data[:place] + forged + data[place + len(forged) :])
    with running(tiny) as process, Client(process.address) as client:
        assert {is_answered(client, data) for data in files} == {True, False}
        process.terminate()
        assert (process.stdout.read(), process.log()) == ("", "")
