"""What a call does, whichever transport brought it and whichever backend answers it.

It runs on the event loop, so it only checks, translates and waits. A call that fails raises a
`CallError`, for its transport to tell.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import CallError, Overloaded, TelemetryOff
from s1_engine.core.faults import for_client
from s1_engine.core.messages import EngineInfo, Request, Selection, Subscription
from s1_engine.observing import selections
from s1_server import statuses, translation
from s1_server.access import Access, Callers
from s1_server.admission import Admission, Place
from s1_server.backends import Backend, RecordMessages
from s1_server.metrics import Metrics, Snapshot

logger = logging.getLogger(__name__)

_ARRIVAL_SECONDS = 120  # Or a client that vanished in mid-upload would keep its place for hours.

Read = Callable[[], Awaitable[bytes]]


class Service:
    model: EngineInfo  # As at start-up, so for what never changes.

    def __init__(self, backend: Backend, access: Access) -> None:
        self._backend, self.settings = backend, backend.settings
        self.availability = backend.availability
        self.callers = Callers(access)
        self.admission = Admission(self.settings)
        self.num_subscribers = 0
        self._metrics = Metrics()

    async def start(self) -> None:
        self.model = await self._backend.start()
        self.availability.serve()

    def failed(self, transport: str, method: str, error: Exception) -> CallError:
        """Counts the call, and gives what its client may be told."""
        told = for_client(logger, error)
        self.count(transport, method, statuses.code_of(told).name)
        return told

    def count(self, transport: str, method: str, status: str) -> None:
        self._metrics.count_call(transport, method, status)

    async def predict(
        self, read: Read, parse: Callable[[bytes], Request]
    ) -> tuple[Request, pb.PredictResponse]:
        """Nothing is read until the request has a place in the queue."""
        self.availability.check()
        async with self.availability.calls.scope():
            with self.admission.place() as place:
                request = self._accept(await in_time(read), parse, place)
                arrived = time.perf_counter()
                response = await self._backend.predict(request)
        response.timing.total_ms = 1000 * (time.perf_counter() - arrived)
        self._metrics.observe(response.timing)
        return request, response

    @contextlib.contextmanager
    def subscription(self, wanted: Subscription) -> Iterator[RecordMessages]:
        self.availability.check()
        wanted = wanted._replace(selection=self._resolve(wanted.selection))
        if (count := self.num_subscribers) >= (limit := self.settings.max_subscribers):
            cause = f"there are {count} subscribers; the limit is {limit} (max_subscribers)"
            raise Overloaded(cause, retry_seconds=None)
        self.num_subscribers += 1
        try:
            with self._backend.subscription(wanted) as messages:
                yield messages
        finally:
            self.num_subscribers -= 1

    async def server_info(self) -> pb.GetServerInfoResponse:
        self.availability.check()
        infos = await self._backend.infos()
        return translation.to_server_info(infos, self.admission.stats(), self.settings)

    async def metrics(self) -> bytes:
        """In Prometheus's text format. Unlike the other calls, it works while none is served."""
        infos: dict[str, EngineInfo] = {}
        with contextlib.suppress(CallError):
            self.availability.check()
            infos = await self._backend.infos()
        counts = self.admission.stats(), self.num_subscribers, self._backend.num_lost
        return self._metrics.render(Snapshot(infos, *counts))

    def _accept(self, data: bytes, parse: Callable[[bytes], Request], place: Place) -> Request:
        """The bytes do not outlive this, so a waiting request is held once."""
        self.admission.fill(place, len(data))
        return parse(data)

    def _resolve(self, selection: Selection, field_prefix: str = "") -> Selection:
        if not self.settings.telemetry:
            raise TelemetryOff
        return selections.resolve(selection, self.model.shape, field_prefix)


async def in_time(read: Read) -> bytes:
    try:
        async with asyncio.timeout(_ARRIVAL_SECONDS):
            return await read()
    except TimeoutError:
        raise statuses.TooSlow(f"the request took over {_ARRIVAL_SECONDS} s to arrive") from None
