"""Serialized requests that a server must refuse, for the soak and for timing refusals."""

import base64
import io
import random
import zlib

from PIL import Image

from s1.v1.decision_pb2 import GetServerInfoResponse, PredictRequest, Question
from s1_server import cases

PREDICT = "/s1.v1.DecisionService/Predict"


def questions(count: int, options: int = 2) -> list[Question]:
    listed = [{"id": f"Row {number}"} for number in range(options)]
    return [Question(id=str(n), goal=f"Open order {n}", options=listed) for n in range(count)]


def malformed() -> dict[str, bytes]:
    """Maps the start of each refusal's message to a request that earns it."""
    png = cases.load()["640x480-8-distinct"].image
    return {
        "request: is no": png[:999],
        "text: holds an image": _request(text=base64.b64encode(png).decode()),
        "questions: is empty": _request([], text="x"),
        "questions[1].id: repeats": _request(questions(1) * 2, text="x"),
        "capture.layers": _request(text="x", capture={"layers": [999]}),
        "image: is damaged": _request(image=png[: len(png) // 2]),
        "image: holds base64": _request(image=b"iVBORw0KGgo" * 99),
    }


def over_limits(info: GetServerInfoResponse) -> dict[tuple[str, str], bytes]:
    """Maps a limit and a description to a request that exceeds it and is slow to check."""
    limits = info.limits
    room, draw = limits.max_message_bytes - 1000, random.Random(0)
    characters = limits.max_text_bytes - 50_000
    tree = cases.load()["text-15446"].text

    def chinese(count: int) -> str:
        return "".join(map(chr, draw.choices(range(0x4E00, 0x9FA0), k=count)))

    def lines(count: int) -> str:
        return (tree * (1 + count // len(tree)))[:count]

    every_row = {"kinds": ["RECORD_KIND_HIDDEN_STATE"], "rows": "ROWS_ALL"}
    most = questions(limits.max_questions)
    shared = limits.max_expanded_text_bytes // limits.max_questions
    longest = limits.max_state_tokens or limits.max_prompt_tokens
    longest_name = "max_state_tokens" if limits.max_state_tokens else "max_prompt_tokens"
    requests = {
        ("max_message_bytes", "one byte too many"): bytes(limits.max_message_bytes + 1),
        ("max_sent_pixels", "a PNG of 144 megapixels"): _request(image=_blank_png(12_000)),
        ("max_sent_pixels", "the same, padded to a full message"): _request(
            image=_blank_png(12_000, padding=room - 100_000)
        ),
        ("max_text_bytes", "a full message of text"): _request(text=lines(room)),
        ("max_expanded_text_bytes", "a tree under every goal"): _request(
            most, text=lines(characters)
        ),
        (longest_name, "digits, one token each"): _request(text="7" * longest),
        ("max_prompt_tokens", "the most tree allowed"): _request(text=lines(characters)),
        ("max_prompt_tokens", "the most Chinese allowed"): _request(text=chinese(characters // 3)),
        ("max_prompt_tokens", "one endless word"): _request(text="ab" * (characters // 2)),
        ("max_request_tokens", "digits under every goal"): _request(
            most, text="7" * min(shared, longest - 999)
        ),
        ("max_text_bytes", "a full message of questions"): b"\x22\0" * (room // 2),
        ("max_questions", "a megabyte of questions"): b"\x22\0" * (limits.max_text_bytes // 2),
        ("max_options", "every question with too many"): _request(
            questions(limits.max_questions, 4 * limits.max_options), text="x"
        ),
        ("max_capture_bytes", "every row of a long tree"): _request(
            text="7" * (longest - 999), capture=every_row
        ),
    }
    if info.format != "cua":  # In other formats, goals share a tree.
        del requests["max_expanded_text_bytes", "a tree under every goal"]
        del requests["max_request_tokens", "digits under every goal"]
    if limits.max_state_tokens:
        requests["max_state_tokens", "the longest array"] = _request(state_json=str([1] * 300_000))
    return requests


def _request(asked: list[Question] | None = None, **fields: object) -> bytes:
    asked = questions(1) if asked is None else asked
    return PredictRequest(questions=asked, **fields).SerializeToString()


def _blank_png(side: int, padding: int = 0) -> bytes:
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    png, chunk = file.getvalue(), b"paDd" + bytes(padding)
    return png[:33] + padding.to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + png[33:]
