"""The path of one call, whichever transport brought it and whichever backend answers it.

Everything here runs on the event loop, so it only authenticates, admits and waits.
"""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import CallError, Overloaded
from s1_engine.core.faults import for_client
from s1_engine.core.messages import Request
from s1_engine.observing import selections
from s1_server.access import Access, Authenticator, Right
from s1_server.admission import Admission
from s1_server.availability import STOPPING, AbortScope
from s1_server.backends import Backend, RecordMessages
from s1_server.errors import UploadTimeout, status_of
from s1_server.metrics import Metrics, Snapshot
from s1_server.shedding import Shedder

logger = logging.getLogger(__name__)

UPLOAD_SECONDS = 120  # Without this bound, a client that vanished would stay queued for hours.
_POLL_SECONDS = 0.01

_Result = TypeVar("_Result")


class Call(NamedTuple):
    """What a transport knows of a call before its message has been read."""

    authorizations: Sequence[str]
    certificate: Callable[[], bytes]  # Returns the client's certificate in PEM, under mutual TLS.
    chunks: Callable[[], AsyncIterator[bytes]]  # Yields the message as it arrives.
    connection: str
    timeout: float | None = None  # HTTP cannot say how long its client will wait.


class Service:
    model: pb.GetServerInfoResponse  # This is taken at start-up, so its counters are stale.

    def __init__(self, backend: Backend, access: Access, is_exposed: bool) -> None:
        """The server `is_exposed` if it listens beyond loopback."""
        self.access, self.is_exposed = access, is_exposed
        self._backend, self.settings = backend, backend.settings
        self.availability = backend.availability
        self.num_subscribers = 0
        self._authenticator = Authenticator(access, is_exposed)
        self._admission = Admission(self.settings)
        self._shedder = Shedder(self._admission.queued)
        self._metrics = Metrics()

    async def start(self) -> None:
        await self._backend.start()
        self.model = await self._backend.info()
        self.availability.serve()

    async def handle(
        self, transport: str, method: str, work: Awaitable[_Result]
    ) -> _Result | CallError:
        """Runs a call and counts its status. A failure is returned, in a form fit for a client."""
        status = "CANCELLED"
        try:
            result, status = await work, "OK"
            return result
        except Exception as error:
            status = status_of(failure := for_client(logger, error))
            return failure
        finally:
            self._metrics.count_call(transport, method, status)

    async def predict(
        self, call: Call, parse: Callable[[bytes], Request]
    ) -> tuple[Request, pb.PredictResponse]:
        """The engine validates what `parse` makes of the message."""
        tenant = self.authenticate(call, "predict")
        self.availability.check()
        # An HTTP client hangs up by closing its connection, so that cannot say who it was.
        known_as = tenant if call.timeout is None else tenant or call.connection
        try:
            with self._shedder.attempt(known_as, call.timeout):
                async with self.availability.calls.track() as scope:
                    return await self._answer(call, parse, tenant, scope)
        except Overloaded:
            self._admission.stats.refusals += 1
            raise

    async def _answer(
        self, call: Call, parse: Callable[[bytes], Request], tenant: str, scope: AbortScope
    ) -> tuple[Request, pb.PredictResponse]:
        caller = tenant or call.connection
        due = time.perf_counter() + (math.inf if call.timeout is None else call.timeout)
        with self._admission.admit(caller, scope) as entry:
            data = await _read(call, functools.partial(self._admission.add_bytes, entry))
            self._admission.enqueue(entry)
            request = parse(data)
            del data  # A waiting request should be in memory only once.
            arrived = time.perf_counter()
            request = replace(request, tenant=tenant, caller=caller, timeout=due - arrived)
            response = await self._backend.predict(request)
        response.timing.total_ms = 1000 * (time.perf_counter() - arrived)
        # The transport sends the response first.
        asyncio.get_running_loop().call_soon(self._metrics.observe, response.timing)
        return request, response

    @contextlib.asynccontextmanager
    async def subscribe(
        self, call: Call, parse: Callable[[bytes], pb.StreamRecordsRequest]
    ) -> AsyncIterator[RecordMessages]:
        self.authenticate(call, "watch")
        self.availability.check()
        message = parse(await _read(call))
        self.availability.check()  # The server may have begun to stop during the read.
        wanted = selections.resolve(message, self.model.layer_types, self.settings)
        if (count := self.num_subscribers) >= (limit := self.settings.max_subscribers):
            cause = f"there are {count} subscribers; the limit is {limit} (max_subscribers)"
            raise Overloaded(cause)
        self.num_subscribers += 1
        try:
            with self._backend.subscription(wanted) as messages:
                yield messages
        finally:
            self.num_subscribers -= 1

    async def server_info(self, call: Call) -> pb.GetServerInfoResponse:
        self.authenticate(call)
        await _read(call)
        self.availability.check()
        info = await self._backend.info()
        info.queue.CopyFrom(self._admission.stats)
        return info

    async def metrics(self, call: Call) -> bytes:
        """Returns Prometheus's text format, even while the server is not serving."""
        self.authenticate(call)
        infos: Mapping[str, pb.GetServerInfoResponse] = {}
        with contextlib.suppress(CallError):
            self.availability.check()
            info = await self._backend.info()
            infos = info.replicas or {"": info}
        counts = self._admission.stats, self.num_subscribers, self._backend.num_lost_replicas
        return self._metrics.render(Snapshot(infos, *counts))

    def authenticate(self, call: Call, right: Right | None = None) -> str:
        return self._authenticator.tenant_of(call.authorizations, call.certificate, right)

    async def drain(self, grace_seconds: float) -> None:
        """Refuses new calls, finishes the accepted requests, and then ends the subscriptions."""
        self.availability.stop(STOPPING)
        queue, deadline = self._admission, time.monotonic() + grace_seconds
        # Waits for requests that have fully arrived. Partial uploads get only the grace period.
        while queue.queued or (queue.stats.requests and time.monotonic() < deadline):
            await asyncio.sleep(_POLL_SECONDS)
        self.availability.calls.abort(STOPPING)
        self._backend.end_subscriptions()


async def _read(call: Call, count_bytes: Callable[[int], None] = lambda _: None) -> bytes:
    chunks = []
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in call.chunks():
                count_bytes(len(chunk))
                chunks.append(chunk)
        return b"".join(chunks)
    except TimeoutError:
        raise UploadTimeout(f"the request took over {UPLOAD_SECONDS} s to arrive") from None
