"""Clients for an s1serve server. Nothing here imports torch."""

from s1.v1.decision_pb2 import (
    Answer,
    EagerReason,
    ExecutionMode,
    GetServerInfoResponse,
    Option,
    PredictResponse,
    Question,
)
from s1_client.clients import AsyncClient, Client

__all__ = [
    "Answer",
    "AsyncClient",
    "Client",
    "EagerReason",
    "ExecutionMode",
    "GetServerInfoResponse",
    "Option",
    "PredictResponse",
    "Question",
]
