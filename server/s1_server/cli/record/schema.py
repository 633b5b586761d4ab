"""Converts a record to one Parquet row, in which the columns of other kinds are null.

Users keep these files, so a column never changes its name, type or meaning within a version.
New columns go last. The comments in the schema name the kinds of record that fill each column.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.message import Message

from s1.enums import short_name
from s1.v1 import decision_pb2 as pb
from s1_client import to_numpy

_FORMAT_VERSION = 1
_BY_OPTION = pa.map_(pa.string(), pa.float64())
_ANSWER = pa.struct(
    {
        "question_id": pa.string(),
        "choice": pa.string(),
        "confidence": pa.float64(),
        "probabilities": _BY_OPTION,
        "logits": _BY_OPTION,
    }
)
SCHEMA = pa.schema(
    {
        "run": pa.string(),
        "sequence": pa.int64(),
        "step": pa.int64(),
        "time": pa.timestamp("us", "UTC"),
        "kind": pa.string(),
        "request_id": pa.string(),
        # hidden_state, layer_stats, logit_lens and attention_map
        "question_id": pa.string(),
        "layer": pa.int32(),
        "token_start": pa.int32(),
        "token_end": pa.int32(),
        # hidden_state and attention_map
        "dtype": pa.string(),
        "shape": pa.list_(pa.int32()),
        "values": pa.list_(pa.float32()),
        # layer_stats
        "layer_type": pa.string(),
        "norm": pa.float64(),
        "max_abs": pa.float64(),
        "non_finite": pa.int64(),
        # logit_lens
        "probabilities": _BY_OPTION,
        # step
        "rows": pa.int32(),
        "request_ids": pa.list_(pa.string()),
        "layout": pa.string(),
        "mode": pa.string(),
        "eager_reason": pa.string(),
        "vision_layouts": pa.list_(pa.string()),
        "gpu_ms": pa.float64(),
        "vision_ms": pa.float64(),
        # decision
        "answers": pa.list_(_ANSWER),
        "model": pa.string(),
        "prompt_tokens": pa.int64(),
        "computed_tokens": pa.int64(),
        "prepare_ms": pa.float64(),
        "queue_ms": pa.float64(),
        "model_ms": pa.float64(),
        "total_ms": pa.float64(),
        # gap
        "missed": pa.int64(),
        "missed_by_kind": pa.map_(pa.string(), pa.int64()),
        "first_step": pa.int64(),
        "last_step": pa.int64(),
        "reasons": pa.list_(pa.string()),
        # attention_map
        "char_starts": pa.list_(pa.int32()),
        "char_ends": pa.list_(pa.int32()),
        # decision
        "page_budget": pa.int32(),
        "page_scorer": pa.string(),
        "dense_questions": pa.bool_(),
        "exact_page_budget": pa.int32(),
        # every kind
        "replica": pa.string(),
    },
    metadata={"s1.format_version": str(_FORMAT_VERSION)},
)


def to_row(record: pb.Record, run: str) -> dict[str, Any]:
    """The row may also have keys that are not columns, which Arrow ignores."""
    row = _flatten(record) | {"run": run, "time": record.unix_micros}
    row |= {name: row.get(name) or None for name in ("request_id", "replica", "eager_reason")}
    if not record.HasField("layer"):
        row |= dict.fromkeys(("question_id", "layer", "token_start", "token_end"))
    for name in ("char_starts", "char_ends"):
        row[name] = np.array(row[name], np.int32) if row[name] else None
    if record.HasField("tensor"):
        row["values"] = to_numpy(record.tensor).ravel()
    if record.HasField("step_report"):
        row["vision_layouts"] = [execution.layout for execution in record.step_report.vision]
    return row


def _flatten(message: Message) -> dict[str, Any]:
    """Returns by name the fields of the message, and of the messages that are set within it."""
    row: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        name = field.name
        if field.is_repeated:
            value = getattr(message, name)
            is_map = hasattr(value, "items")
            row[name] = sorted(value.items()) if is_map else [_cell(field, item) for item in value]
        elif field.message_type:
            row |= _flatten(getattr(message, name)) if message.HasField(name) else {}
        elif name != "data":  # A tensor's data is stored as `values`.
            row[name] = _cell(field, getattr(message, name))
    return row


def _cell(field: Any, value: Any) -> Any:
    if field.enum_type:
        return short_name(getattr(pb, field.enum_type.name), value)
    return _flatten(value) if field.message_type else value
