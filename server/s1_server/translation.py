"""Translates between protobuf messages and the engine's dataclasses."""

import dataclasses
import functools
import operator
from typing import Any

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import InvalidRequest
from s1_engine.core.messages import (
    CacheStats,
    EngineInfo,
    Execution,
    LayerType,
    Option,
    PageScorer,
    Prediction,
    Question,
    RecordKind,
    Request,
    Rows,
    Selection,
    Size,
    Sparsity,
    Subscription,
)
from s1_engine.core.settings import Settings

WIRE_KINDS = {kind: getattr(pb, f"RECORD_KIND_{kind.name}") for kind in RecordKind}
WIRE_LAYER_TYPES = {kind: getattr(pb, f"LAYER_TYPE_{kind.name}") for kind in LayerType}
_KINDS = {number: kind for kind, number in WIRE_KINDS.items()}
_ROWS = {0: Rows.ANSWER} | {getattr(pb, f"ROWS_{rows.name}"): rows for rows in Rows}
_SCORERS = {0: PageScorer.MEAN_KEY} | {getattr(pb, f"PAGE_SCORER_{s.name}"): s for s in PageScorer}


def to_request(message: pb.PredictRequest, tenant: str = "") -> Request:
    questions = tuple(
        Question(
            question.id,
            question.goal,
            tuple(Option(o.id, o.label, o.role, o.action, o.entity_id) for o in question.options),
        )
        for question in message.questions
    )
    size = message.rgb_size
    return Request(
        questions,
        message.image,
        message.text,
        message.app,
        message.task_family,
        message.request_id,
        _selection(message.capture, "capture.") if message.HasField("capture") else None,
        _sparsity(message),
        message.skip_cache,
        Size(size.width, size.height) if message.HasField("rgb_size") else None,
        tenant,
    )


def _sparsity(message: pb.PredictRequest) -> Sparsity | None:
    if message.page_scorer not in _SCORERS:
        raise InvalidRequest("page_scorer", f"{message.page_scorer} is not a scorer")
    if message.page_budget:
        return Sparsity(message.page_budget, _SCORERS[message.page_scorer], message.dense_questions)
    for field in ("page_scorer", "dense_questions"):
        if getattr(message, field):
            raise InvalidRequest(field, "is set, but page_budget is not")
    return None


def to_subscription(message: pb.StreamRecordsRequest) -> Subscription:
    selection = _selection(message)
    if not 0 < (rate := message.sample_rate if message.HasField("sample_rate") else 1) <= 1:
        raise InvalidRequest("sample_rate", f"is {rate}; it must be above 0, up to 1")
    return Subscription(selection, message.request_id_prefix, rate)


def _selection(message: pb.Capture | pb.StreamRecordsRequest, prefix: str = "") -> Selection:
    """In an error, `prefix` is put before the name of the field."""
    kinds = set(message.kinds)
    if unknown := kinds - _KINDS.keys():
        raise InvalidRequest(f"{prefix}kinds", f"{min(unknown)} is not a kind of record")
    if message.rows not in _ROWS:
        raise InvalidRequest(f"{prefix}rows", f"{message.rows} is not a choice of rows")
    known = frozenset(_KINDS[kind] for kind in kinds)
    return Selection(known, frozenset(message.layers), _ROWS[message.rows])


def to_response(prediction: Prediction) -> pb.PredictResponse:
    sent, seen = prediction.image_sent, prediction.image_seen
    return pb.PredictResponse(
        request_id=prediction.request_id,
        image_sent=sent._asdict() if sent else None,
        image_seen=seen._asdict() if seen else None,
        executions=map(to_execution, prediction.executions),
        **decision_fields(prediction),
    )


def decision_fields(prediction: Prediction) -> dict[str, Any]:
    """Returns the fields that a response and a decision record have in common."""
    sparse = prediction.sparsity and pb.SparseAttention(
        page_budget=prediction.sparsity.page_budget,
        page_scorer=f"PAGE_SCORER_{prediction.sparsity.page_scorer.name}",
        dense_questions=prediction.sparsity.dense_questions,
        exact_page_budget=prediction.exact_page_budget,
    )
    return {
        "sparse_attention": sparse,
        "model": prediction.model,
        "answers": [vars(answer) for answer in prediction.answers],
        "usage": pb.Usage(
            prompt_tokens=prediction.prompt_tokens, computed_tokens=prediction.computed_tokens
        ),
        "timing": pb.Timing(
            prepare_ms=prediction.prepare_ms,
            queue_ms=prediction.queue_ms,
            model_ms=prediction.model_ms,
            total_ms=prediction.total_ms,
        ),
    }


def to_execution(run: Execution) -> pb.Execution:
    reason = f"EAGER_REASON_{run.eager_reason.name}" if run.eager_reason else None
    return pb.Execution(layout=run.layout, mode=_mode(run.mode), eager_reason=reason)


def to_server_info(
    infos: dict[str, EngineInfo], queue: pb.QueueInfo, settings: Settings
) -> pb.GetServerInfoResponse:
    """Reports the totals over all engines, and then each named replica by itself."""
    total = _engine_info(functools.reduce(_add_counters, infos.values()), settings)
    total.queue.CopyFrom(queue)
    for replica in filter(None, infos):
        total.replicas[replica].CopyFrom(_engine_info(infos[replica], settings))
    return total


def _add_counters(first: EngineInfo, second: EngineInfo) -> EngineInfo:
    """Returns `first` with the counters and memory of `second` added to its own."""

    def added(mine: Any, other: Any, *unchanged: str) -> Any:
        sums = {
            name: _sum(value, getattr(other, name))
            for name, value in vars(mine).items()
            if name not in unchanged
        }
        return dataclasses.replace(mine, **sums)

    return dataclasses.replace(
        first,
        device_memory_bytes=first.device_memory_bytes + second.device_memory_bytes,
        cache=CacheStats(*map(operator.add, first.cache, second.cache)),
        graphs=added(first.graphs, second.graphs, "layouts"),
        telemetry=added(first.telemetry, second.telemetry, "subscribers"),
    )


def _sum(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return {key: first.get(key, 0) + second.get(key, 0) for key in first | second}
    return first + second


def _engine_info(info: EngineInfo, settings: Settings) -> pb.GetServerInfoResponse:
    uses_graphs = settings.graph and info.device != "cpu"
    return pb.GetServerInfoResponse(
        models={str(modality): name for modality, name in info.models.items()},
        format=info.format,
        random_weights=settings.random_weights,
        device=info.device,
        device_name=info.device_name,
        device_memory_bytes=info.device_memory_bytes,
        dtype=info.shape.dtype,
        limits=pb.Limits(max_pixels=settings.max_pixels, **dataclasses.asdict(info.limits)),
        graphs=pb.GraphInfo(
            mode=_mode(settings.graph_mode if uses_graphs else "eager"),
            max_shapes=settings.graph_max_shapes,
            max_memory_mib=settings.graph_max_memory_mib,
            max_tokens=settings.graph_max_tokens,
            min_uses=settings.graph_min_uses,
            **dataclasses.asdict(info.graphs),
        ),
        cache=pb.CacheInfo(max_mib=settings.cache_mib, **info.cache._asdict()),
        warm_up_seconds=info.warm_up_seconds,
        pinned_products=info.pinned_products,
        layer_types=[WIRE_LAYER_TYPES[kind] for kind in info.shape.layer_types],
        hidden_size=info.shape.width,
        telemetry=pb.TelemetryInfo(
            enabled=settings.telemetry,
            ring_mib=settings.telemetry_ring_mib,
            queue_mib=settings.telemetry_queue_mib,
            **dataclasses.asdict(info.telemetry),
        ),
    )


def _mode(name: str) -> str:
    return f"EXECUTION_MODE_{name.upper()}"
