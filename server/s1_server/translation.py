"""Between protobuf messages and the engine's dataclasses."""

import dataclasses

from s1.v1 import decision_pb2 as pb
from s1_engine.messages import EagerReason, EngineInfo, Option, Prediction, Question, Request
from s1_engine.settings import Settings


def to_request(message: pb.PredictRequest) -> Request:
    questions = tuple(
        Question(
            question.id,
            question.goal,
            tuple(Option(o.id, o.label, o.role, o.action, o.entity_id) for o in question.options),
        )
        for question in message.questions
    )
    return Request(
        questions, message.image, message.text, message.app, message.task_family, message.request_id
    )


def to_response(prediction: Prediction, request_id: str) -> pb.PredictResponse:
    sent, seen = prediction.image_sent, prediction.image_seen
    return pb.PredictResponse(
        request_id=request_id,
        model=prediction.model,
        answers=[vars(answer) for answer in prediction.answers],
        usage=pb.Usage(
            prompt_tokens=prediction.prompt_tokens, computed_tokens=prediction.computed_tokens
        ),
        image_sent=sent._asdict() if sent else None,
        image_seen=seen._asdict() if seen else None,
        timing=pb.Timing(
            prepare_ms=prediction.prepare_ms,
            queue_ms=prediction.queue_ms,
            model_ms=prediction.model_ms,
        ),
        executions=[
            pb.Execution(
                layout=run.layout, mode=_mode(run.mode), eager_reason=_why(run.eager_reason)
            )
            for run in prediction.executions
        ],
    )


def to_server_info(
    info: EngineInfo, settings: Settings, max_message_bytes: int
) -> pb.GetServerInfoResponse:
    uses_graphs = settings.graph and info.device != "cpu"
    return pb.GetServerInfoResponse(
        models={str(modality): name for modality, name in info.models.items()},
        random_weights=settings.random_weights,
        device=info.device,
        device_name=info.device_name,
        dtype=info.dtype,
        limits=pb.Limits(
            max_message_bytes=max_message_bytes,
            max_pixels=settings.max_pixels,
            **dataclasses.asdict(info.limits),
        ),
        graphs=pb.GraphInfo(
            mode=_mode(settings.graph_mode if uses_graphs else "eager"),
            max_shapes=settings.graph_max_shapes,
            max_memory_mib=settings.graph_max_memory_mib,
            max_tokens=settings.graph_max_tokens,
            min_uses=settings.graph_min_uses,
            **dataclasses.asdict(info.graphs),
        ),
        pinned_products=info.pinned_products,
    )


def _mode(name: str) -> str:
    return f"EXECUTION_MODE_{name.upper()}"


def _why(reason: EagerReason | None) -> str | None:
    return f"EAGER_REASON_{reason.name}" if reason else None
