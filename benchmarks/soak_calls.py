"""Makes the soak's requests, and checks how each call ends."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import grpc
import numpy as np
from bad_requests import PREDICT, malformed, over_limits

from s1.v1.decision_pb2 import (
    Answer,
    GetServerInfoResponse,
    PredictRequest,
    PredictResponse,
    Record,
)
from s1_client import to_numpy
from s1_server import cases

KEPT = "kept/"  # This begins the id of each call that is not cut short on purpose.
MAY_HAVE_RUN = {"answered", "cancelled", "expired", "pushed out"}
DEADLINE_REQUESTS = 40, 1000  # A call's deadline is worth this many requests' work, or between.
SHARES = {"good": 70, "bad": 10, "cancelled": 10, "expired": 10}
_ENDS_OF_ANY = "overloaded", "pushed out", "expired"
_CASES = {
    "text-139": 60,
    "text-712": 10,
    "text-15446": 0.5,
    "320x240-2-repeated": 20,
    "640x480-8-distinct": 8,
    "1280x800-1": 1.5,
}
_LONG_CHARACTERS = 11_000  # This needs several steps, and fits in SmolVLM's context.
_HIDDEN_STATE = "RECORD_KIND_HIDDEN_STATE"
_CAPTURE = {"kinds": ["RECORD_KIND_LOGIT_LENS", _HIDDEN_STATE], "layers": [0]}
_CPU_TOLERANCE = 1e-5
_CPU_ROW_TOLERANCE = 1e-4  # This is relative to a hidden state's largest value.
_WORKERS = 8  # The server has this many worker threads in each pool.


def connect(address: str, *options: tuple[str, int]) -> grpc.aio.Channel:
    """Opens a channel with its own connection, which gRPC would otherwise share."""
    return grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1), *options])


def good_requests(count: int, info: GetServerInfoResponse) -> list[PredictRequest]:
    """Each request has its own screen. Some skip the cache, capture records, or are sparse."""
    draw, requests = random.Random(0), []
    served = {n: case for n, case in cases.load().items() if n in _CASES and _is_served(case, info)}
    for name, case in served.items():
        for _ in range(round(count * _CASES[name] / sum(map(_CASES.get, served)))):
            request = cases.variant(case, len(requests))
            request.text = request.text[:_LONG_CHARACTERS]
            request.skip_cache = draw.random() < 0.2
            request.page_budget = 8 * (len(request.text) > 1000 and draw.random() < 0.3)
            if draw.random() < 0.1:
                request.MergeFrom(PredictRequest(capture=_CAPTURE))
            requests.append(request)
    return requests


def _is_served(case: PredictRequest, info: GetServerInfoResponse) -> bool:
    return ("image" if case.image else "text") in info.models


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    unexpected: Counter[str] = field(default_factory=Counter)
    wrong_answers: int = 0
    by_id: dict[str, str] = field(default_factory=dict)  # Bad calls have no entry here.
    slowest_refusal: float = 0  # This is in seconds, and includes refusals by a full queue.


class Caller:
    """An id ends in the number of its request, which tells whose answer a record must hold."""

    def __init__(self, channel: grpc.aio.Channel, info: GetServerInfoResponse, count: int) -> None:
        self._predict = channel.unary_unary(PREDICT, None, PredictResponse.FromString)
        self._is_exact, self._draw = info.device != "cpu", random.Random(1)
        self._good = [request.SerializeToString() for request in good_requests(count, info)]
        self._alone: list[PredictResponse] = []
        self._rows_alone: list[dict[str, np.ndarray]] = []  # These are the last layer's rows.
        self._last_rows = {"kinds": [_HIDDEN_STATE], "layers": [len(info.layer_types) - 1]}
        bad = [*malformed().items()]
        bad += ((limit, data) for (limit, _), data in over_limits(info).items())
        self._bad = [(c, d) for c, d in bad if "image" in info.models or not _is_of_an_image(c)]
        # A request past a limit is sent rarely, since it can cost as much as a hundred good ones.
        self._bad_shares = [1 if cause.startswith("max_") else 50 for cause, _ in self._bad]
        self.tally, self._request_seconds = Tally(), 0.0

    async def learn_answers(self) -> None:
        """Records the answer to each request when it runs alone and skips the cache."""
        cold = PredictRequest(skip_cache=True).SerializeToString()
        self._alone = [await self._predict(data + cold) for data in self._good]
        for request in map(PredictRequest.FromString, self._good):
            request.ClearField("capture")
            request.MergeFrom(PredictRequest(capture=self._last_rows, skip_cache=True))
            records = (await self._predict(request.SerializeToString())).records
            self._rows_alone.append({r.question_id: to_numpy(r.tensor) for r in records})

    def begin(self, capacity: float) -> None:
        """Gives every call a deadline from now on. Of the tally so far, only its faults count."""
        self._request_seconds = 1 / capacity
        self.tally = Tally(unexpected=self.tally.unexpected, wrong_answers=self.tally.wrong_answers)

    async def send_every_bad_request(self) -> None:
        """Warms up every worker with every bad request, since memory grows at a first use."""
        for cause, data in self._bad:
            calls = (self._outcome(self._predict(data), cause=cause) for _ in range(_WORKERS))
            for outcome in await asyncio.gather(*calls):
                self._count("bad", outcome)

    def alone(self, request_id: str) -> PredictResponse:
        return self._alone[_number(request_id)]

    def is_right(self, request_id: str, answers: Iterable[Answer]) -> bool:
        answers, expected = list(answers), list(self.alone(request_id).answers)
        if self._is_exact or len(answers) != len(expected):
            return answers == expected
        return all(
            abs(ours.probabilities[option] - probability) <= _CPU_TOLERANCE
            for ours, theirs in zip(answers, expected, strict=True)
            for option, probability in theirs.probabilities.items()
        )

    def has_right_row(self, record: Record) -> bool:
        expected = self._rows_alone[_number(record.request_id)][record.question_id]
        tolerance = 0 if self._is_exact else _CPU_ROW_TOLERANCE * np.abs(expected).max()
        return np.abs(to_numpy(record.tensor) - expected).max() <= tolerance

    def unaccounted_decisions(self, decided: Counter[str], num_missed: int) -> int:
        """An answered call must have a decision, one that was cut short may, and no other."""
        outcomes = self.tally.by_id
        may = Counter(id for id, outcome in outcomes.items() if outcome in MAY_HAVE_RUN)
        must = Counter(id for id, outcome in outcomes.items() if outcome == "answered")
        return (decided - may).total() + max(0, (must - decided).total() - num_missed)

    async def call(self, kind: str, name: str) -> None:
        """`kind` is one of SHARES."""
        started = time.perf_counter()
        timeout = self._request_seconds * self._draw.uniform(*DEADLINE_REQUESTS) or None
        if kind == "bad":
            [(cause, data)] = self._draw.choices(self._bad, self._bad_shares)
            outcome = await self._outcome(self._predict(data, timeout=timeout), cause=cause)
        else:
            number = self._draw.randrange(len(self._good))
            request_id = f"{name}/{number}"
            data = self._good[number] + PredictRequest(request_id=request_id).SerializeToString()
            # The call may be cut off at any point, from its upload to after its answer.
            patience = (timeout or 0) * self._draw.random() ** 3
            call = self._predict(data, timeout=patience if kind == "expired" else timeout)
            if kind == "cancelled":
                asyncio.get_running_loop().call_later(patience, call.cancel)
            outcome = await self._outcome(call, request_id=request_id)
            self.tally.by_id[request_id] = outcome
        if outcome in ("refused", "overloaded"):
            seconds = time.perf_counter() - started
            self.tally.slowest_refusal = max(self.tally.slowest_refusal, seconds)
        self._count(kind, outcome)

    def _count(self, kind: str, outcome: str) -> None:
        if outcome in (*_ENDS_OF_ANY, "refused" if kind == "bad" else "answered", kind):
            self.tally.outcomes[outcome] += 1
        else:
            self.tally.unexpected[f"{kind}: {outcome}"] += 1

    async def _outcome(
        self, call: grpc.aio.UnaryUnaryCall, request_id: str = "", cause: str = ""
    ) -> str:
        code, details = await call.code(), await call.details()
        match code:
            case grpc.StatusCode.OK:
                if request_id:
                    self._check(request_id, await call)
                return "answered"
            case grpc.StatusCode.CANCELLED:
                return "cancelled"
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return "expired"
            case grpc.StatusCode.INVALID_ARGUMENT if cause and cause in details:
                return "refused"
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                if "grpc-retry-pushback-ms" in await call.trailing_metadata():
                    return "pushed out" if "holds the most" in details else "overloaded"
                if cause == "max_message_bytes":
                    return "refused"
        return f"{code.name} ({details})"

    def _check(self, request_id: str, response: PredictResponse) -> None:
        self.tally.wrong_answers += not (
            response.request_id == request_id
            and len(response.records) == len(self.alone(request_id).records)
            and self.is_right(request_id, response.answers)
        )


def _number(request_id: str) -> int:
    return int(request_id.rpartition("/")[2])


def _is_of_an_image(cause: str) -> bool:
    return cause.startswith("image:") or cause == "max_sent_pixels"
