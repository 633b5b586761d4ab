"""One request's way through the engine: its job, the engine thread's steps, its answers.

Its coroutines run on the caller's event loop, and hand everything heavy to a thread.
"""

import asyncio
import contextlib
import dataclasses
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from s1_engine import readout
from s1_engine.errors import Overloaded, TelemetryOff
from s1_engine.inputs.validation import validate
from s1_engine.messages import EngineInfo, Prediction, RecordKind, Request, Selection
from s1_engine.settings import Limits, Settings
from s1_engine.watching import selections
from s1_engine.watching.audience import Audience
from s1_engine.watching.hub import Hub
from s1_engine.watching.lulls import Lulls
from s1_engine.watching.records import Records
from s1_engine.watching.watchers import Watcher

if TYPE_CHECKING:
    from s1_engine.runtime import Runtime

_WORKERS = 8


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._workers = ThreadPoolExecutor(_WORKERS, "s1-worker")
        self._engine_thread = ThreadPoolExecutor(1, "s1-engine")  # Launches all model work.
        self._runtime: Runtime | None = None
        self._num_accepted = 0
        self._emptied = asyncio.Event()
        self._emptied.set()
        self._hub = Hub(settings.telemetry_queue_mib << 20)
        self.lulls = Lulls()

    @property
    def is_ready(self) -> bool:
        return self._runtime is not None

    @property
    def has_subscribers(self) -> bool:
        return bool(self._hub.subscribers)

    @property
    def limits(self) -> Limits:
        assert self._runtime
        return self._runtime.limits

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._runtime = await loop.run_in_executor(self._engine_thread, self._load, loop)

    async def close(self) -> None:
        """Waits for the work in hand, then lets go of the model."""
        runtime, self._runtime = self._runtime, None
        if runtime:
            await asyncio.wrap_future(self._engine_thread.submit(runtime.close))
        self._workers.shutdown(wait=False)
        self._engine_thread.shutdown(wait=False)

    def info(self) -> EngineInfo:
        assert self._runtime
        return self._runtime.info()

    def subscription(
        self, selection: Selection, request_id_prefix: str, sample_rate: float
    ) -> contextlib.AbstractContextManager[Watcher]:
        """Sees the requests that join the queue while it is entered."""
        return self._hub.subscription(self._resolve(selection), request_id_prefix, sample_rate)

    async def end_subscriptions(self) -> None:
        """Each ends once it has been read up to the last of the requests in hand."""
        await self._emptied.wait()
        self._hub.end_subscriptions()

    async def predict(self, request: Request) -> tuple[Prediction, list[Records]]:
        """The answers, and the records of the request's own `capture`."""
        if self._num_accepted >= self.limits.max_queued_requests:
            raise Overloaded(f"{self._num_accepted} requests are waiting already; try again later")
        self._num_accepted += 1
        self._emptied.clear()
        try:
            with self.lulls.request():
                if not request.capture:
                    return await self._predict(request, None), []
                with self._hub.capture(self._resolve(request.capture, "capture.")) as capture:
                    return await self._predict(request, capture), await capture.collect()
        finally:
            self._num_accepted -= 1
            if not self._num_accepted:
                self._emptied.set()

    def _resolve(self, selection: Selection, field_prefix: str = "") -> Selection:
        assert self._runtime
        if not self.settings.telemetry:
            raise TelemetryOff
        return selections.resolve(selection, self._runtime.shape, field_prefix)

    async def _predict(self, request: Request, capture: Watcher | None) -> Prediction:
        arrived, runtime = time.perf_counter(), self._runtime
        assert runtime
        validate(request, runtime.limits, self.settings.modalities)
        request = dataclasses.replace(
            request,
            id=request.id or uuid.uuid4().hex,
            sparsity=request.sparsity if runtime.shape.attention_layers else None,
            # A capture misses nothing, and only computing a screen gives its rows.
            skip_cache=request.skip_cache or bool(capture and capture.selection.has_screen_rows),
        )
        job, size_sent = await runtime.jobs.build(request)
        watchers = self._hub.subscribers_of(request.id)
        if capture:
            limit = runtime.limits.max_capture_bytes
            selections.check_capture_fits(capture.selection, request, job, runtime.shape, limit)
            watchers.append(capture)
        audience = Audience(request, job, watchers) if watchers else None
        if audience and request.text and audience.wanting(RecordKind.ATTENTION_MAP):
            audience.characters = self._workers.submit(runtime.jobs.characters, request)
        job.is_watched, prepared = bool(audience), time.perf_counter()
        outcome = await runtime.runner.run(job, audience)
        image, sparsity = job.segments[0].image, job.sparsity
        prediction = Prediction(
            request_id=request.id,
            model=runtime.names[job.modality],
            answers=[
                readout.answer(question, outcome.letter_logits[segment])
                for question, segment in zip(request.questions, job.answer_segments, strict=True)
            ],
            prompt_tokens=sum(segment.prompt_tokens for segment in job.answer_segments),
            computed_tokens=outcome.computed_tokens,
            image_sent=size_sent,
            image_seen=image.size if image else None,
            executions=outcome.executions,
            sparsity=sparsity,
            exact_page_budget=job.exact_page_budget(sparsity) if sparsity else 0,
            prepare_ms=1000 * (prepared - arrived),
            queue_ms=1000 * (outcome.started - prepared),
            model_ms=1000 * (outcome.finished - outcome.started),
            total_ms=1000 * (time.perf_counter() - arrived),
        )
        if audience:
            audience.announce(prediction, outcome.last_step)
        return prediction

    def _load(self, loop: asyncio.AbstractEventLoop) -> "Runtime":
        # Importing torch takes seconds, during which the server already answers health checks.
        from s1_engine.runtime import Runtime

        return Runtime(
            self.settings, self._hub, self.lulls, self._workers, self._engine_thread, loop
        )
