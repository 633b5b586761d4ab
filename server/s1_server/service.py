"""DecisionService's handlers. They run on the event loop, so they only translate and wait."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator

import grpc

from s1.v1 import decision_pb2 as pb
from s1.v1.decision_pb2_grpc import DecisionServiceServicer
from s1_client.records import SUBSCRIBED_KEY
from s1_engine.engine import Engine
from s1_engine.errors import InvalidRequest, Overloaded, TelemetryFailed, TelemetryOff
from s1_engine.inputs.validation import check_counts
from s1_server import record_messages, translation
from s1_server.deliveries import Deliveries

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 32 << 20
_STATUS_OF = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    TelemetryOff: grpc.StatusCode.FAILED_PRECONDITION,
    TelemetryFailed: grpc.StatusCode.INTERNAL,
}


class DecisionService(DecisionServiceServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.deliveries = Deliveries()

    async def Predict(
        self, request: pb.PredictRequest, context: grpc.aio.ServicerContext
    ) -> pb.PredictResponse:
        arrived = time.perf_counter()
        async with self._handling(context):
            if request.HasField("capture"):
                self.deliveries.add(context)
            # Translating costs time for each option, so their number is bounded first.
            check_counts(request.questions, self._engine.limits)
            prediction, records = await self._engine.predict(translation.to_request(request))
        response = translation.to_response(prediction)
        record_messages.add_whole(response, records)
        response.timing.total_ms = 1000 * (time.perf_counter() - arrived)
        return response

    async def StreamRecords(
        self, request: pb.StreamRecordsRequest, context: grpc.aio.ServicerContext
    ) -> None:
        engine = self._engine
        rate = request.sample_rate if request.HasField("sample_rate") else 1
        async with self._handling(context):
            self.deliveries.add(context)
            selection = translation.to_selection(request)
            with engine.subscription(selection, request.request_id_prefix, rate) as watcher:
                await context.send_initial_metadata([(SUBSCRIBED_KEY, "true")])
                while await watcher.wait():
                    await engine.lulls.wait()
                    for message in record_messages.to_stream(watcher.take()):
                        await context.write(message)  # Waits while the subscriber does not read.
                        self.deliveries.messages_streamed += 1
                        await engine.lulls.wait()

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: grpc.aio.ServicerContext
    ) -> pb.GetServerInfoResponse:
        engine = self._engine
        async with self._handling(context):
            return translation.to_server_info(engine.info(), engine.settings, MAX_MESSAGE_BYTES)

    @contextlib.asynccontextmanager
    async def _handling(self, context: grpc.aio.ServicerContext) -> AsyncIterator[None]:
        """Ends the call with the status that fits whatever goes wrong inside."""
        if not self._engine.is_ready:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the model is still loading")
        if self.deliveries.is_finishing:  # Otherwise a stopping server's GOAWAY turns calls away.
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")
        try:
            yield
        except grpc.aio.InternalError:
            pass  # How a write ends when its client has gone, which is no fault of ours.
        except Exception as error:
            if status := _STATUS_OF.get(type(error)):
                await context.abort(status, str(error))
            logger.exception("a request failed")
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            await context.abort(grpc.StatusCode.INTERNAL, cause)
