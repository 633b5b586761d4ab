"""Clients for an s1serve server. Nothing here imports torch."""

from s1.v1.decision_pb2 import (
    Answer,
    Capture,
    EagerReason,
    ElementAnswer,
    ExecutionMode,
    GapReason,
    GetServerInfoResponse,
    LayerType,
    Option,
    PageScorer,
    PredictRequest,
    PredictResponse,
    Question,
    Record,
    RecordKind,
    Rows,
)
from s1_client.clients import AsyncClient, Client
from s1_client.records import AsyncRecordStream, RecordStream, to_numpy

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncRecordStream",
    "Capture",
    "Client",
    "EagerReason",
    "ElementAnswer",
    "ExecutionMode",
    "GapReason",
    "GetServerInfoResponse",
    "LayerType",
    "Option",
    "PageScorer",
    "PredictRequest",
    "PredictResponse",
    "Question",
    "Record",
    "RecordKind",
    "RecordStream",
    "Rows",
    "to_numpy",
]
