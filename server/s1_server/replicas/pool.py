"""The backend that routes calls to replicas. Runs on the frontend's event loop."""

import asyncio
import contextlib
import copy
import functools
import itertools
import logging
import re
from collections.abc import Iterator, MutableMapping
from typing import Any

from google.protobuf.message import Message

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import CallError, LoadError, Unavailable
from s1_engine.core.messages import Request
from s1_engine.core.settings import Settings
from s1_engine.observing.selections import Selection
from s1_server.availability import Availability, InFlightCalls
from s1_server.backends import RecordMessages
from s1_server.replicas import router_listeners
from s1_server.replicas.cluster import Cluster, Placement
from s1_server.replicas.merging import MergedStream
from s1_server.replicas.messages import ReplicaLost, Subscriptions
from s1_server.replicas.router import ReplicaRouter
from s1_server.replicas.routing_keys import routing_key

logger = logging.getLogger(__name__)

_ATTEMPTS = 2  # The request itself may be what crashes replicas, so it is resent only once.
_RETRY_SECONDS = 1.0
_INFO_SECONDS = 2  # A replica that takes longer to report is left out of the totals.
# These fields of a server's info are the same in every replica, and are not summed.
_NOT_COUNTS = re.compile(r"max_.*|.*_mib|min_uses|mode|layouts|enabled|record_inputs|subscribers")
_ALL_DOWN = "every replica is down; Ray is starting others"


class ReplicaPool:
    def __init__(self, settings: Settings, placement: Placement) -> None:
        self.settings, self.availability = settings, Availability()
        self._cluster = Cluster(settings, placement, self.availability.fail)
        self._handle: Any = None
        self.num_lost_replicas = 0
        self._calls: dict[str, InFlightCalls] = {}  # The keys are the replicas that are up.
        self._subscriptions = Subscriptions(0, {}, have_ended=False)
        self._streams: set[MergedStream] = set()
        self._broadcasts: set[asyncio.Task] = set()
        self._has_started = False

    async def start(self) -> None:
        router_listeners.append(self._replicas_changed)
        self._handle = await self._cluster.deploy()
        # The handle makes its router at its first call, which names no replica and so finds none.
        await self._handle.remote("", self._subscriptions, "info")
        if not await self._ask_all():
            raise LoadError("the replicas ended as soon as they had started")
        self._has_started = True

    async def predict(self, request: Request) -> pb.PredictResponse:
        for replica in self._router.owners(routing_key(request))[:_ATTEMPTS]:
            with contextlib.suppress(ReplicaLost):
                response = await self._call(replica, "predict", request)
                response.replica = replica
                for record in response.records:
                    record.replica = replica
                return response
        raise Unavailable("the replicas that this request was sent to are lost", _RETRY_SECONDS)

    @contextlib.contextmanager
    def subscription(self, wanted: Selection) -> Iterator[RecordMessages]:
        key = self._subscriptions.version
        self._update(by_id=self._subscriptions.by_id | {key: wanted})
        stream = MergedStream(lambda replica: self._call(replica, "read", key), self._calls)
        self._streams.add(stream)
        try:
            for replica in self._calls:
                stream.add_replica(replica)
            yield stream.messages()
        finally:
            self._streams.remove(stream)
            stream.close()
            self._update(by_id={k: v for k, v in self._subscriptions.by_id.items() if k != key})
            self._broadcast()

    async def info(self) -> pb.GetServerInfoResponse:
        if not (infos := await self._ask_all()):
            raise Unavailable(_ALL_DOWN, _RETRY_SECONDS)
        total, *others = map(copy.deepcopy, infos.values())
        for other in others:
            _add_counts(
                total, other, "device_memory_bytes", "cache", "graphs", "steps", "telemetry"
            )
        total.MergeFrom(pb.GetServerInfoResponse(replicas=infos))
        return total

    def end_subscriptions(self) -> None:
        self._update(have_ended=True)
        self._broadcast()
        for stream in self._streams:
            stream.end()

    async def close(self) -> None:
        self._has_started = False
        for broadcast in self._broadcasts:
            broadcast.cancel()
        if self._handle and not self.availability.failure.done():
            await self._handle.shutdown_async()
        await self._cluster.close()

    async def _call(self, replica: str, method: str, *arguments: Any) -> Any:
        send = functools.partial(self._handle.options(session_id=replica).remote, replica)
        try:
            # A machine that vanishes resets no connection, so only `abort` can end its calls.
            async with self._calls[replica].track():
                reply = await send(self._subscriptions, method, *arguments)
        except (Exception, asyncio.CancelledError) as error:  # Ray reports a loss in many ways.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if method == "predict":
                logger.warning("replica %s lost a request: %s", replica, type(error).__name__)
            raise ReplicaLost from None
        if isinstance(reply, CallError):
            raise reply
        return reply

    async def _ask_all(self) -> dict[str, pb.GetServerInfoResponse]:
        replicas = sorted(self._calls)
        calls = (asyncio.wait_for(self._call(name, "info"), _INFO_SECONDS) for name in replicas)
        replies = zip(replicas, await asyncio.gather(*calls, return_exceptions=True), strict=True)
        return {name: reply for name, reply in replies if not isinstance(reply, BaseException)}

    def _update(self, **changes: Any) -> None:
        version = self._subscriptions.version + 1
        self._subscriptions = self._subscriptions._replace(version=version, **changes)

    def _broadcast(self) -> None:
        """Sends the subscriptions to every replica, since an idle one would not hear of them."""
        self._broadcasts.add(broadcast := asyncio.create_task(self._ask_all()))
        broadcast.add_done_callback(self._broadcasts.remove)

    def _replicas_changed(self, router: ReplicaRouter) -> None:
        self._router, names = router, router.names
        for lost in self._calls.keys() - names:
            self._calls.pop(lost).abort("the replica is lost")
            if self._has_started:
                self.num_lost_replicas += 1
                logger.warning("replica %s is lost; %d are up", lost, len(names))
        for new in names - self._calls.keys():
            self._calls[new] = InFlightCalls()
            for stream in self._streams:
                stream.add_replica(new)
        if self._has_started and names:
            self.availability.serve()
        elif self._has_started:
            self.availability.pause(_ALL_DOWN, _RETRY_SECONDS)


def _add_counts(total: Message, other: Message, *names: str) -> None:
    for name in itertools.filterfalse(_NOT_COUNTS.fullmatch, names):
        own, added = getattr(total, name), getattr(other, name)
        if isinstance(own, Message):
            _add_counts(own, added, *own.DESCRIPTOR.fields_by_name)
        elif isinstance(own, MutableMapping):
            own.update({key: own.get(key, 0) + count for key, count in added.items()})
        else:
            setattr(total, name, own + added)
