"""Calls as any gRPC client makes them, and what their refusals say."""

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_status import rpc_status

from support.waiting import PATIENCE

PREDICT = "/s1.v1.DecisionService/Predict"
SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


def refused(call, *arguments, **keywords):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **keywords)
    return raised.value


def never_sent(done):
    done.wait(PATIENCE)
    yield from ()


def detail(error, kind):
    """None if the status has none of that kind."""
    status, message = rpc_status.from_call(error), kind()
    return message if status and any(packed.Unpack(message) for packed in status.details) else None


def health(channel):
    return HealthStub(channel).Check(HealthCheckRequest(), timeout=PATIENCE).status


def health_changes(channel):
    """An iterator of the statuses that follow SERVING."""
    watch = HealthStub(channel).Watch(HealthCheckRequest(), timeout=PATIENCE)
    assert next(watch).status == SERVING
    return (response.status for response in watch)
