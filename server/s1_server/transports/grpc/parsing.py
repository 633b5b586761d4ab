"""Parses a call's message, unless parsing alone would block the event loop.

An empty option takes two bytes on the wire and a hundred in memory, so 32 MiB of them take seconds
and over a gigabyte to parse. A long message is therefore first parsed as a type that knows only the
images, which leaves the rest undecoded. Only they may be longer than the limits on text allow.
"""

from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError

from s1.v1.decision_pb2 import Image, Limits, PredictRequest, StreamRecordsRequest
from s1_engine.core.errors import InvalidRequest, OverLimit
from s1_engine.core.messages import Request
from s1_engine.core.validation import check_counts, check_image_count, check_tags

_FRAMING_BYTES = 48  # This bounds the tags and lengths of one question or option.
_OTHER_BYTES = 1 << 16  # This allows for the fields that are not text, such as a list of layers.

# The type has the name of the real one, since that name appears in errors.
_FILE = FileDescriptorProto(name="image_only.proto", syntax="proto3")
_FIELDS = _FILE.message_type.add(name="PredictRequest").field
_FIELDS.add(name="image", number=PredictRequest.IMAGE_FIELD_NUMBER, type="TYPE_BYTES")
# Here `images` is not repeated, so its entries merge into one, and empty ones take no memory.
_FIELDS.add(name="images", number=PredictRequest.IMAGES_FIELD_NUMBER, type_name="Images")
_FILE.message_type.add(name="Images").field.add(
    name="data", number=Image.DATA_FIELD_NUMBER, type="TYPE_BYTES", label="LABEL_REPEATED"
)
_ImageOnly = message_factory.GetMessages([_FILE])["PredictRequest"]


def predict_request(data: bytes, limits: Limits) -> Request:
    num_entries = limits.max_questions * (1 + limits.max_options)
    max_bytes = limits.max_text_bytes + num_entries * _FRAMING_BYTES + _OTHER_BYTES
    if len(data) > max_bytes:
        known = _parse(_ImageOnly, data)
        check_image_count(len(known.images.data), limits)
        size = len(data) - sum(map(len, [known.image, *known.images.data]))
        if size > max_bytes:
            raise _too_long("text, questions, request_id", size, limits)
    message = _parse(PredictRequest, data)
    # The engine counts too, but copying the 700,000 entries that fit would take over a second.
    check_counts(message.questions, limits)
    check_image_count(len(message.images), limits)
    check_tags(message.tags)
    if len(data) > limits.max_text_bytes:  # Too much JSON would take long to parse.
        _check_json_size(message, limits)
    return Request.of(message)


def subscription(data: bytes, limits: Limits) -> StreamRecordsRequest:
    if len(data) > limits.max_text_bytes + _OTHER_BYTES:
        raise _too_long("request_id_prefix, kinds, layers", len(data), limits)
    return _parse(StreamRecordsRequest, data)


def _check_json_size(message: PredictRequest, limits: Limits) -> None:
    if (size := len(message.state_json)) > limits.max_text_bytes:
        raise _too_long("state_json", size, limits)
    for question in message.questions:
        size += len(question.goal_json) + sum(len(o.label_json) for o in question.options)
    if size > limits.max_text_bytes:
        raise _too_long("state_json, questions", size, limits)


def _parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        cause = f"is no {kind.__name__}, or holds a string that is not UTF-8"
        raise InvalidRequest("request", cause) from None


def _too_long(fields: str, size: int, limits: Limits) -> OverLimit:
    return OverLimit(fields, f"{size} bytes in all", "max_text_bytes", limits.max_text_bytes)
