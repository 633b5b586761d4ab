"""One request's path through the engine: check it, build its job, run its steps, and answer.

The coroutines run on the caller's event loop, and hand everything heavy to a thread.
"""

import asyncio
import contextlib
import dataclasses
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import StepFailed
from s1_engine.core.messages import Request
from s1_engine.core.settings import Settings
from s1_engine.core.validation import check_request, check_text_size
from s1_engine.core.workers import Workers
from s1_engine.formats.answers import write_answer
from s1_engine.inputs import mentions, stray_images
from s1_engine.loading.memory import refusing_failures
from s1_engine.observing import selections
from s1_engine.observing.request_subscribers import RequestSubscribers
from s1_engine.observing.subscribers import Subscriber
from s1_engine.observing.telemetry import Telemetry
from s1_engine.scheduler.segments import Job

if TYPE_CHECKING:
    from s1_engine.runner.collector import JobOutput
    from s1_engine.runner.step_loop import StepLoop

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, settings: Settings, on_failure: Callable[[str], None]) -> None:
        """`on_failure` gets the cause if no step can ever run again.

        Requests in flight then never end, so the caller must cancel them.
        """
        self.settings, self._on_failure = settings, on_failure
        # Images have their own threads, so that neither a text nor a refusal waits behind them.
        self._workers, self._image_workers = Workers("s1-worker"), Workers("s1-image")
        self._engine_thread = ThreadPoolExecutor(1, "s1-engine")  # It loads, and launches steps.
        self._step_loop: StepLoop | None = None
        self._telemetry = Telemetry(settings)

    async def predict(self, sent: Request) -> pb.PredictResponse:
        assert self._step_loop
        arrived = time.perf_counter()
        with self._telemetry.idle_gate.request(), contextlib.ExitStack() as stack:
            request, wanted = self._accept(sent)
            self._step_loop.make_way()
            job = await self._preprocessor.build(request)
            job.caller, job.timeout, job.arrived = request.caller, request.timeout, arrived
            capture = stack.enter_context(self._telemetry.capture(wanted)) if wanted else None
            job.subscribers = self._subscribers(request, job, capture)
            prepared = time.perf_counter()
            try:
                with self._step_loop.run(job) as output:
                    response = self._unanswered(request, job)  # The device is at work meanwhile.
                    await output.done
                self._answer(response, request, job, output)
            except (StepFailed, FloatingPointError):
                if job.subscribers:  # An audit needs the input that the model failed on.
                    job.subscribers.announce(sent, None, output.last_step)
                raise

            response.timing.prepare_ms = 1000 * (prepared - arrived)
            response.timing.queue_ms = 1000 * (output.started - prepared)
            response.timing.model_ms = 1000 * (output.finished - output.started)
            response.timing.total_ms = 1000 * (time.perf_counter() - arrived)
            if job.subscribers:
                job.subscribers.announce(sent, response, output.last_step)
            if capture:
                await capture.collect(response.records.add)
            return response

    def _accept(self, request: Request) -> tuple[Request, selections.Selection | None]:
        """Checks the request's fields for every transport and format, and fills in the defaults."""
        frontend, shape, wanted = self._model.frontend, self._model.shape, None
        if request.capture:
            wanted = selections.resolve(request.capture, shape.layer_types, self.settings)
        check_request(request, frontend.limits, frontend.routes.keys())
        # A stray image is often past the limit on text too, but its sender needs to hear of this.
        stray_images.check(request, frontend.limits.max_text_bytes)
        check_text_size(request, frontend.limits)
        request = mentions.resolve(request, frontend.limits)
        sparsity = request.sparsity if shape.attention_layers else None
        if sparsity and not sparsity.page_scorer:
            sparsity = sparsity._replace(page_scorer=pb.PAGE_SCORER_MEAN_KEY)
        # A capture misses nothing, and only computing a state gives its rows.
        skip_cache = request.skip_cache or bool(wanted and wanted.has_state_rows)
        id = request.id or uuid.uuid4().hex
        return dataclasses.replace(request, id=id, sparsity=sparsity, skip_cache=skip_cache), wanted

    def _subscribers(
        self, request: Request, job: Job, capture: Subscriber | None
    ) -> RequestSubscribers | None:
        subscribers = self._telemetry.streams_watching(request.id)
        if capture:
            limit = self._model.frontend.limits.max_capture_bytes
            selections.check_capture_fits(capture.selection, request, job, self._model.shape, limit)
            subscribers.append(capture)
        if not subscribers:
            return None
        readout, fingerprint = self._model.frontend.logits, self._model.fingerprint
        watching = RequestSubscribers(request, job, subscribers, readout, fingerprint)
        if not request.images and watching.wanting(pb.RECORD_KIND_ATTENTION_MAP):
            watching.characters = self._workers.submit(self._preprocessor.characters, request)
        return watching

    def _unanswered(self, request: Request, job: Job) -> pb.PredictResponse:
        """Returns the response, with all that does not depend on the job's steps."""
        frontend, sparse = self._model.frontend, None
        if job.sparsity:
            exact = job.exact_page_budget(job.sparsity)
            sparse = pb.SparseAttention(**job.sparsity._asdict(), exact_page_budget=exact)
        segments = [segment for own in job.by_question for segment in own]
        return pb.PredictResponse(
            request_id=request.id,
            model=frontend.routes[request.modality].model_name,
            fingerprint=self._model.fingerprint,
            quantization=self.settings.quantize,
            sparse_attention=sparse,
            usage=pb.Usage(
                prompt_tokens=sum(segment.prompt_tokens for segment in segments),
                input_tokens=frontend.format.input_tokens(segments),
            ),
            **_image_sizes(job),
        )

    def _answer(
        self, response: pb.PredictResponse, request: Request, job: Job, output: "JobOutput"
    ) -> None:
        response.executions.extend(output.executions)
        response.usage.computed_tokens = output.computed_tokens
        frontend = self._model.frontend
        for question, own in zip(request.questions, job.by_question, strict=True):
            logits = frontend.logits(question, [output.head_outputs[segment] for segment in own])
            write_answer(response.answers.add(), frontend.format, question, logits)

    async def info(self) -> pb.GetServerInfoResponse:
        return self._model.info(self._telemetry.info())

    def subscription(
        self, wanted: selections.Selection
    ) -> contextlib.AbstractContextManager[AsyncIterator[pb.StreamRecordsResponse]]:
        """Watches the requests that are queued while it is entered."""
        return self._telemetry.subscription(wanted)

    def end_subscriptions(self) -> None:
        """A subscription ends once it has been read up to the last step that has been launched."""
        self._telemetry.end_subscriptions()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._step_loop = await loop.run_in_executor(self._engine_thread, self._load, loop)
        watchdog, limits = self._step_loop.watchdog, self._model.frontend.limits
        watchdog.failure.add_done_callback(self._halt)
        self._watch = asyncio.create_task(watchdog.watch(limits.max_step_seconds))

    async def close(self) -> None:
        """Waits for the work in flight, and frees the model. A failed engine can do neither."""
        step_loop, self._step_loop = self._step_loop, None
        if step_loop:
            if not (failure := step_loop.watchdog.failure).done():
                closed = asyncio.wrap_future(step_loop.close())
                either: list[asyncio.Future] = [closed, failure]
                done, _ = await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            self._watch.cancel()
        self._workers.close()
        self._image_workers.close()
        # A thread frees its CUDA events as it ends. On a lost device torch then prints warnings,
        # which would follow the server's last line.
        if not (step_loop and step_loop.watchdog.failure.done()):
            self._engine_thread.shutdown(wait=False)

    def _load(self, loop: asyncio.AbstractEventLoop) -> "StepLoop":
        # Importing torch takes seconds, during which the server already answers health checks.
        with refusing_failures():
            from s1_engine.loading.startup import LoadedModel
            from s1_engine.preprocessing import Preprocessor
            from s1_engine.runner.step_loop import StepLoop

            self._model = LoadedModel(self.settings, self._telemetry)
        self._preprocessor = Preprocessor(self._model.frontend, self._workers, self._image_workers)
        return StepLoop(self._model.runner, self._engine_thread, loop)

    def _halt(self, failure: asyncio.Future[str]) -> None:
        cause = failure.result()
        logger.critical("the engine has failed for good: %s", cause)
        self._telemetry.halt(cause)
        self._on_failure(cause)


def _image_sizes(job: Job) -> dict[str, Any]:
    for _, image in job.segments[0].images:
        return {"image_sent": image.size_sent._asdict(), "image_seen": image.size._asdict()}
    return {}
