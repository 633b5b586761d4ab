"""The soak's subscribers: some stay and must account for every record, and others come and go."""

import asyncio
import contextlib
import random
from collections import Counter
from typing import Any

import grpc
from soak_calls import KEPT, Caller, connect

from s1.enums import short_name
from s1.v1.decision_pb2 import Record, RecordKind
from s1.v1.decision_pb2_grpc import DecisionServiceStub
from s1_client.requests import build_subscription

_KINDS = ["step", "decision", "hidden_state", "layer_stats", "logit_lens", "attention_map"]
_LENS_TOLERANCE = 1e-4
_NO_READ_AHEAD = "grpc.http2.bdp_probe", 0  # Otherwise the client buffers megabytes.


class Reader:
    """Counts records, and those that are out of order or have the wrong contents.

    Decisions, and the last layer's lenses and hidden states, must match the request run alone.
    """

    def __init__(self, caller: Caller, num_layers: int) -> None:
        self._caller, self._last_layer = caller, num_layers - 1
        self.received: Counter[str] = Counter()
        self.missed: Counter[str] = Counter()
        self.decided: Counter[str] = Counter()  # The keys are request ids.
        self.num_wrong = 0
        self.may_read = asyncio.Event()
        self.may_read.set()

    async def read(self, stream: Any) -> None:
        sequence = 1
        while await self.may_read.wait() and (message := await stream.read()) is not grpc.aio.EOF:
            for record in message.records:
                self.num_wrong += record.sequence != sequence or not self._is_right(record)
                sequence = record.sequence + (record.gap.missed or 1)
                if record.gap.missed:
                    self.missed.update(dict(record.gap.missed_by_kind))
                else:
                    self.received[short_name(RecordKind, record.kind)] += 1

    def _is_right(self, record: Record) -> bool:
        if record.kind == RecordKind.RECORD_KIND_HIDDEN_STATE and record.layer == self._last_layer:
            return self._caller.has_right_row(record)
        if record.HasField("decision"):
            self.decided[record.request_id] += 1
            return self._caller.is_right(record.request_id, record.decision.answers)
        if record.HasField("logit_lens") and record.layer == self._last_layer:
            answers = self._caller.alone(record.request_id).answers
            return any(
                all(
                    abs(record.logit_lens.probabilities[option] - probability) <= _LENS_TOLERANCE
                    for option, probability in answer.probabilities.items()
                )
                for answer in answers
                if answer.question_id == record.question_id
            )
        return record.gap.missed == sum(record.gap.missed_by_kind.values())


class Subscribers:
    def __init__(self, address: str, caller: Caller, num_layers: int) -> None:
        self._address, self._caller, self._num_layers = address, caller, num_layers
        self._draw = random.Random(2)
        self.readers = [Reader(caller, num_layers) for _ in range(4)]
        self.steady, self.stalling, self.unfiltered, self.visitors = self.readers
        self.num_visits = 0

    async def stay(self, stack: contextlib.AsyncExitStack) -> list[asyncio.Task[None]]:
        """Subscribes the three that stay. Their tasks end when the server does."""
        tasks = []
        for reader, kinds, layers, prefix, options in (
            (self.steady, ["logit_lens"], [self._num_layers - 1], KEPT, []),
            (self.stalling, ["hidden_state"], [], KEPT, [_NO_READ_AHEAD]),
            (self.unfiltered, [], [], "", []),
        ):
            request = build_subscription(["decision", *kinds], layers, "answer", prefix, 1)
            channel = await stack.enter_async_context(connect(self._address, *options))
            stream = DecisionServiceStub(channel).StreamRecords(request)
            await stream.initial_metadata()
            tasks.append(asyncio.create_task(reader.read(stream)))
        return tasks

    def due(self, reader: Reader, ends: set[str]) -> Counter[str]:
        """Counts by kind a staying subscriber's records, if the calls that ended so ran in full."""
        caller = self._caller
        ids = [id for id, end in caller.tally.by_id.items() if id.startswith(KEPT) and end in ends]
        questions = sum(len(caller.alone(id).answers) for id in ids)
        if reader is self.steady:
            return Counter(decision=len(ids), logit_lens=questions)
        return Counter(decision=len(ids), hidden_state=questions * self._num_layers)

    async def stall_now_and_then(self, seconds: float) -> None:
        try:
            while True:
                self.stalling.may_read.clear()
                await asyncio.sleep(0.8 * seconds)
                self.stalling.may_read.set()
                await asyncio.sleep(0.2 * seconds)
        finally:
            self.stalling.may_read.set()

    async def come_and_go(self, longest_seconds: float) -> None:
        """Each visit has a connection of its own, and half of them never read."""
        draw = self._draw
        while True:
            kinds = draw.sample(_KINDS, draw.randint(1, 3))
            request = build_subscription(kinds, [], "answer", "", draw.choice([0.05, 0.2]))
            async with connect(self._address) as channel:
                stream = DecisionServiceStub(channel).StreamRecords(request)
                reading = self.visitors.read(stream) if draw.random() < 0.5 else stream.code()
                task = asyncio.create_task(reading)
                try:
                    if (await asyncio.wait([task], timeout=draw.random() * longest_seconds))[0]:
                        raise RuntimeError(
                            f"a stream ended early: {task.exception() or task.result()}"
                        )
                finally:
                    task.cancel()
            self.num_visits += 1
