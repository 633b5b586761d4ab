"""One request's way through the engine: its job, the engine thread's steps, its answers.

Its coroutines run on the caller's event loop, and hand everything heavy to a thread.
"""

import asyncio
import contextlib
import dataclasses
import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from s1_engine.core.errors import TelemetryOff
from s1_engine.core.messages import EngineInfo, Prediction, RecordKind, Request, Subscription
from s1_engine.core.settings import Settings
from s1_engine.core.validation import check_counts, validate
from s1_engine.core.workers import Workers
from s1_engine.formats import answers as readout
from s1_engine.loading.memory import refusing_shortage
from s1_engine.observing import selections
from s1_engine.observing.idle_gate import IdleGate
from s1_engine.observing.records import Records
from s1_engine.observing.request_subscribers import RequestSubscribers
from s1_engine.observing.subscribers import Subscriber
from s1_engine.observing.telemetry import Hub

if TYPE_CHECKING:
    from s1_engine.loading.startup import Runtime

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, settings: Settings, on_failure: Callable[[str], None]) -> None:
        """`on_failure` gets the cause if no step can ever run again.

        Requests in hand then never end, so the caller must cancel them.
        """
        self.settings, self._on_failure = settings, on_failure
        # Apart, so that neither a text nor a refusal waits behind large images.
        self._workers, self._decoders = Workers("s1-worker"), Workers("s1-decoder")
        self._engine_thread = ThreadPoolExecutor(1, "s1-engine")  # Launches all model work.
        self._runtime: Runtime | None = None
        self._hub = Hub(settings.telemetry_queue_mib << 20)
        self.idle_gate = IdleGate()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._runtime = await loop.run_in_executor(self._engine_thread, self._load, loop)
        watchdog = self._runtime.runner.watchdog
        watchdog.failure.add_done_callback(self._halt)
        self._watch = asyncio.create_task(watchdog.watch(self._runtime.max_step_seconds))

    async def close(self) -> None:
        """Waits for the work in hand, then lets go of the model. A failed engine can do neither."""
        runtime, self._runtime = self._runtime, None
        if runtime:
            if not (failure := runtime.runner.watchdog.failure).done():
                closed = asyncio.wrap_future(self._engine_thread.submit(runtime.close))
                either: list[asyncio.Future] = [closed, failure]
                done, _ = await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            self._watch.cancel()
        self._workers.close()
        self._decoders.close()
        self._engine_thread.shutdown(wait=False)

    def info(self) -> EngineInfo:
        assert self._runtime
        return self._runtime.info()

    def subscription(self, wanted: Subscription) -> contextlib.AbstractContextManager[Subscriber]:
        """Sees the requests that join the queue while it is entered. It must be resolved."""
        return self._hub.subscription(wanted)

    def end_subscriptions(self) -> None:
        """A subscription ends once it has been read up to the last step that has been launched."""
        self._hub.end_subscriptions()

    async def predict(self, request: Request) -> tuple[Prediction, list[Records]]:
        """The answers, and the records of its own `capture`."""
        with self.idle_gate.request():
            if not request.capture:
                return await self._predict(request, None), []
            if not self.settings.telemetry:
                raise TelemetryOff
            assert self._runtime
            selection = selections.resolve(request.capture, self._runtime.shape, "capture.")
            with self._hub.capture(selection) as capture:
                return await self._predict(request, capture), await capture.collect()

    def _halt(self, failure: asyncio.Future[str]) -> None:
        cause = failure.result()
        logger.critical("the engine has failed for good: %s", cause)
        self._hub.halt(cause)
        self._on_failure(cause)

    async def _predict(self, request: Request, capture: Subscriber | None) -> Prediction:
        arrived, runtime = time.perf_counter(), self._runtime
        assert runtime
        check_counts(request.questions, runtime.limits)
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
        audience = RequestSubscribers(request, job, watchers) if watchers else None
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
        with refusing_shortage():
            from s1_engine.loading.startup import Runtime

            threads = self._workers, self._decoders, self._engine_thread
            return Runtime(self.settings, self._hub, self.idle_gate, *threads, loop)
