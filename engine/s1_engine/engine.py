"""One request's way through the engine: worker threads, the queue, the engine thread, answers.

Its coroutines run on the caller's event loop, and hand everything heavy to a thread.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from s1_engine import readout
from s1_engine.errors import Overloaded
from s1_engine.inputs.validation import validate
from s1_engine.messages import EngineInfo, Prediction, Request
from s1_engine.settings import Limits, Settings

if TYPE_CHECKING:
    from s1_engine.executor import Outcome
    from s1_engine.inputs.jobs import Job, Screenshot
    from s1_engine.runtime import Runtime

_WORKERS = 8


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._workers = ThreadPoolExecutor(_WORKERS, "s1-worker")
        self._engine_thread = ThreadPoolExecutor(1, "s1-engine")  # Launches all model work.
        self._runtime: Runtime | None = None
        self._num_accepted = 0

    @property
    def is_ready(self) -> bool:
        return self._runtime is not None

    @property
    def limits(self) -> Limits:
        assert self._runtime
        return self._runtime.limits

    async def start(self) -> None:
        self._runtime = await asyncio.wrap_future(self._engine_thread.submit(self._load))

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

    async def predict(self, request: Request) -> Prediction:
        runtime = self._runtime
        assert runtime
        if self._num_accepted >= runtime.limits.max_queued_requests:
            raise Overloaded(f"{self._num_accepted} requests are waiting already; try again later")
        self._num_accepted += 1
        try:
            return await self._predict(runtime, request)
        finally:
            self._num_accepted -= 1

    async def _predict(self, runtime: "Runtime", request: Request) -> Prediction:
        arrived = time.perf_counter()
        on_thread = asyncio.get_running_loop().run_in_executor
        job, screenshot = await on_thread(self._workers, self._prepare, runtime, request)
        prepared = time.perf_counter()

        def execute() -> tuple[float, "Outcome", float]:
            return time.perf_counter(), runtime.executor.run(job), time.perf_counter()

        try:
            started, outcome, finished = await on_thread(self._engine_thread, execute)
        except asyncio.CancelledError:
            job.abandoned.set()  # A queued job never starts, and a running one ends with its step.
            raise
        return Prediction(
            model=runtime.names[job.modality],
            answers=[
                readout.answer(question, outcome.letter_logits[segment])
                for question, segment in zip(request.questions, job.answer_segments, strict=True)
            ],
            prompt_tokens=sum(segment.prompt_tokens for segment in job.answer_segments),
            computed_tokens=sum(len(segment.tokens) for segment in job.segments),
            image_sent=screenshot.size_sent if screenshot else None,
            image_seen=screenshot.patches.size if screenshot else None,
            executions=outcome.executions,
            prepare_ms=1000 * (prepared - arrived),
            queue_ms=1000 * (started - prepared),
            model_ms=1000 * (finished - started),
        )

    def _prepare(self, runtime: "Runtime", request: Request) -> tuple["Job", "Screenshot | None"]:
        validate(request, runtime.limits, self.settings.modalities)
        jobs = runtime.jobs
        if not request.image:
            return jobs.build(jobs.tokenize(request), None), None
        tokenizing = self._workers.submit(jobs.tokenize, request)
        try:
            screenshot = jobs.read_image(request.image)
        finally:
            # If no worker was free to start it, waiting for one could deadlock the pool.
            is_ours = tokenizing.cancel()
        prompts = jobs.tokenize(request) if is_ours else tokenizing.result()
        return jobs.build(prompts, screenshot.patches), screenshot

    def _load(self) -> "Runtime":
        # Importing torch takes seconds, during which the server already answers health checks.
        from s1_engine.runtime import Runtime

        return Runtime(self.settings)
