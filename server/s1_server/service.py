"""DecisionService's handlers. They run on the event loop, so they only translate and wait."""

import logging
import time
import uuid

import grpc

from s1.v1 import decision_pb2 as pb
from s1.v1.decision_pb2_grpc import DecisionServiceServicer
from s1_engine.engine import Engine
from s1_engine.errors import InvalidRequest, Overloaded
from s1_engine.inputs.validation import check_counts
from s1_server import translation

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 32 << 20


class DecisionService(DecisionServiceServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def Predict(
        self, request: pb.PredictRequest, context: grpc.aio.ServicerContext
    ) -> pb.PredictResponse:
        arrived = time.perf_counter()
        await self._require_ready(context)
        try:
            # Translating costs time for each option, so their number is bounded first.
            check_counts(request.questions, self._engine.limits)
            prediction = await self._engine.predict(translation.to_request(request))
        except InvalidRequest as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except Overloaded as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except Exception as error:
            logger.exception("a request failed")
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            await context.abort(grpc.StatusCode.INTERNAL, cause)
        response = translation.to_response(prediction, request.request_id or uuid.uuid4().hex)
        response.timing.total_ms = 1000 * (time.perf_counter() - arrived)
        return response

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: grpc.aio.ServicerContext
    ) -> pb.GetServerInfoResponse:
        await self._require_ready(context)
        engine = self._engine
        return translation.to_server_info(engine.info(), engine.settings, MAX_MESSAGE_BYTES)

    async def _require_ready(self, context: grpc.aio.ServicerContext) -> None:
        if not self._engine.is_ready:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the model is still loading")
