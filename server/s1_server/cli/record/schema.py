"""Converts a record to one Parquet row, in which the columns of other kinds are null.

Users keep these files, so a column never changes its name, type or meaning within a version.
New columns go last. The comments in the schema name the kinds of record that fill each column.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from s1.enums import short_name
from s1.v1 import decision_pb2 as pb
from s1_client import to_numpy

VERSION_KEY, FORMAT_VERSION = b"s1.format_version", b"1"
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
_ELEMENT = pa.struct(
    {
        "question_id": pa.string(),
        "element_id": pa.string(),
        "choice": pa.string(),
        "confidence": pa.float64(),
        "probabilities": _BY_OPTION,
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
        # hidden_state, layer_stats, logit_lens and attention_map
        "prompt_index": pa.int32(),
        # attention_map
        "image_index": pa.int32(),
        # decision, where the first three have an entry for each of `answers`
        "answer_types": pa.list_(pa.string()),
        "nouls": pa.list_(pa.float64()),
        "scores": pa.list_(pa.float64()),
        "elements": pa.list_(_ELEMENT),
        "input_tokens": pa.int64(),
        # every kind
        "fingerprint": pa.string(),
        # gap, for a disconnection, which began at `time`
        "end_time": pa.timestamp("us", "UTC"),
        # decision, if it is approximate
        "quantization": pa.string(),
        # every kind that has a request_id
        "tags": pa.map_(pa.string(), pa.string()),
        # request, as a line of a file of requests, whose paths start at the recording's folder
        "request": pa.string(),
    },
    metadata={VERSION_KEY: FORMAT_VERSION},
)


def to_row(record: pb.Record, run: str) -> dict[str, Any]:
    """The writer adds `end_time` and `request`, which are not of the record alone."""
    row = _fields(record, "sequence", "step") | _body_columns(record)
    row |= {"run": run, "time": record.unix_micros, "kind": short_name(pb.RecordKind, record.kind)}
    row |= {name: getattr(record, name) or None for name in ("request_id", "replica")}
    # A server of an earlier release gives the fingerprint in decisions alone.
    row["fingerprint"] = record.fingerprint or record.decision.fingerprint or None
    row["tags"] = _map_entries(record.tags) or None
    if record.HasField("layer"):
        row |= _fields(record, "question_id", "layer", "token_start", "token_end", "prompt_index")
        row["image_index"] = _optional(record, "image_index")
    if record.char_ends:
        row |= {
            name: np.array(getattr(record, name), np.int32) for name in ("char_starts", "char_ends")
        }
    if record.decision.HasField("sparse_attention"):
        sparse = record.decision.sparse_attention
        row |= _fields(sparse, "page_budget", "dense_questions", "exact_page_budget")
        row["page_scorer"] = short_name(pb.PageScorer, sparse.page_scorer)
    return row


def _body_columns(record: pb.Record) -> dict[str, Any]:
    match record.WhichOneof("body"):
        case "tensor":
            values = to_numpy(record.tensor)
            return {"dtype": record.tensor.dtype, "shape": values.shape, "values": values.ravel()}
        case "layer_stats":
            stats = record.layer_stats
            layer_type = short_name(pb.LayerType, stats.layer_type)
            return _fields(stats, "norm", "max_abs", "non_finite") | {"layer_type": layer_type}
        case "logit_lens":
            return {"probabilities": _map_entries(record.logit_lens.probabilities)}
        case "step_report":
            report = record.step_report
            return _fields(report, "rows", "gpu_ms", "vision_ms") | {
                "request_ids": list(report.request_ids),
                "layout": report.execution.layout,
                "mode": short_name(pb.ExecutionMode, report.execution.mode),
                "eager_reason": short_name(pb.EagerReason, report.execution.eager_reason) or None,
                "vision_layouts": [run.layout for run in report.vision],
            }
        case "decision":
            decision = record.decision
            return (
                _answer_columns(decision.answers)
                | {"model": decision.model, "quantization": decision.quantization or None}
                | _fields(decision.usage, "prompt_tokens", "computed_tokens", "input_tokens")
                | _fields(decision.timing, "prepare_ms", "queue_ms", "model_ms", "total_ms")
            )
        case "gap":
            return _fields(record.gap, "missed", "first_step", "last_step") | {
                "missed_by_kind": _map_entries(record.gap.missed_by_kind),
                "reasons": [short_name(pb.GapReason, reason) for reason in record.gap.reasons],
            }
    return {}


def _answer_columns(answers: Sequence[pb.Answer]) -> dict[str, Any]:
    def choice(answer: pb.Answer, own: pb.Answer | pb.ElementAnswer) -> dict[str, Any]:
        fields = _fields(answer, "question_id") | _fields(own, "choice", "confidence")
        return fields | {"probabilities": _map_entries(own.probabilities)}

    return {
        "answers": [choice(a, a) | {"logits": _map_entries(a.logits)} for a in answers],
        "answer_types": [answer.type for answer in answers],
        "nouls": [_optional(answer, "noul") for answer in answers],
        "scores": [_optional(answer, "score") for answer in answers],
        "elements": [choice(a, e) | _fields(e, "element_id") for a in answers for e in a.elements],
    }


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _fields(message: object, *names: str) -> dict[str, Any]:
    return {name: getattr(message, name) for name in names}


def _map_entries(mapping: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return sorted(mapping.items())
