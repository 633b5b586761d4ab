"""Parses a call's message, unless that alone would hold up the event loop.

Two bytes on the wire make a question of sixty in memory, so 32 MiB of them take seconds and a
gigabyte. A long message is therefore skimmed first, at its top level.
"""

import itertools
from collections.abc import Iterator
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from s1.v1.decision_pb2 import PredictRequest, StreamRecordsRequest
from s1_engine.core.errors import InvalidRequest, OverLimit
from s1_engine.core.settings import Limits, ServedLimits
from s1_engine.core.validation import check_counts

_Message = TypeVar("_Message", bound=Message)

_NESTED = {field.number for field in PredictRequest.DESCRIPTOR.fields if field.message_type}
_FRAMING_BYTES = 48  # Around the texts of one question or option, at most.
_OTHER_BYTES = 1 << 16  # For everything that is no text, such as a list of layers.
_MAX_SKIMMED_FIELDS = 1 << 16
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type, like the next two.
_VARINT, _DELIMITED = 0, 2


def predict_request(data: bytes, limits: ServedLimits) -> PredictRequest:
    entries = limits.max_questions * (1 + limits.max_options)
    if len(data) > (most := limits.max_text_bytes + entries * _FRAMING_BYTES + _OTHER_BYTES):
        _skim(data, most, limits)
    request = _parse(PredictRequest, data)
    check_counts(request.questions, limits)  # Translating costs time for each option.
    return request


def subscription(data: bytes, limits: Limits) -> StreamRecordsRequest:
    if len(data) > limits.max_text_bytes + _OTHER_BYTES:
        fields, amount = "request_id_prefix, kinds, layers", f"take {len(data)} bytes"
        raise OverLimit(fields, amount, "max_text_bytes", limits.max_text_bytes)
    return _parse(StreamRecordsRequest, data)


def _parse(kind: type[_Message], data: bytes) -> _Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise _malformed(kind) from None


def _malformed(kind: type[Message]) -> InvalidRequest:
    return InvalidRequest("request", f"is no {kind.__name__}, or holds a string that is not UTF-8")


def _skim(data: bytes, max_nested_bytes: int, limits: Limits) -> None:
    try:
        fields = list(itertools.islice(_fields(data), _MAX_SKIMMED_FIELDS + limits.max_questions))
    except (IndexError, KeyError):
        raise _malformed(PredictRequest) from None
    unseen = len(data) - sum(size for _, size in fields)
    questions = sum(number == PredictRequest.QUESTIONS_FIELD_NUMBER for number, _ in fields)
    if questions > limits.max_questions:
        amount = f"has {'at least ' if unseen else ''}{questions} entries"
        raise OverLimit("questions", amount, "max_questions", limits.max_questions)
    if unseen:
        raise _malformed(PredictRequest)
    if (nested := sum(size for number, size in fields if number in _NESTED)) > max_nested_bytes:
        amount = f"take {nested} bytes"
        raise OverLimit("questions, capture", amount, "max_text_bytes", limits.max_text_bytes)


def _fields(data: bytes) -> Iterator[tuple[int, int]]:
    """Each one's number, and its size with its tag."""
    start = 0
    while start < len(data):
        tag, end = _varint(data, start)
        number, wire_type = divmod(tag, 8)
        if wire_type in (_VARINT, _DELIMITED):
            value, end = _varint(data, end)
            end += value * (wire_type == _DELIMITED)
        else:
            end += _FIXED_BYTES[wire_type]
        yield number, end - start
        start = end


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise IndexError
