"""Runs a job's steps on the device. Only the engine thread may use it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from tqdm import tqdm

from s1_engine.graphs.cache import GraphCache
from s1_engine.graphs.cuda import capturer_for
from s1_engine.graphs.program import Program
from s1_engine.inputs.jobs import Job
from s1_engine.inputs.patches import Patches
from s1_engine.loading.model import Model
from s1_engine.messages import Execution, PageScorer, Sparsity
from s1_engine.models.decoder import Decoder
from s1_engine.settings import Modality, Settings
from s1_engine.steps import shapes
from s1_engine.steps.decoder_passes import DecoderPasses
from s1_engine.steps.invariance import pin_varying_products
from s1_engine.steps.page_chooser import min_page_budget
from s1_engine.steps.scheduler import Segment, Step
from s1_engine.steps.vision_passes import VisionPasses
from s1_engine.watching.attention_maps import AttentionMaps
from s1_engine.watching.audience import Audience
from s1_engine.watching.lulls import Lulls
from s1_engine.watching.observer import Observer
from s1_engine.watching.watched_step import WatchedStep
from s1_kernels import ops

_CROSS_CHECK_ROWS = 256  # Enough for a state of several chunks, and questions after it.


class Outcome(NamedTuple):
    letter_logits: dict[Segment, list[float]]
    executions: list[Execution]
    last_step: int


class Executor:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        max_prompt_tokens: int,
        observer: Observer | None,
        lulls: Lulls,
    ) -> None:
        self._observer, self._lulls = observer, lulls
        self._num_steps = 0
        self._decoders = model.decoders
        self._distinct = list(
            {decoder.name: decoder for decoder in self._decoders.values()}.values()
        )
        embedding = self._distinct[0].embedding
        self._device = embedding.device
        # A CPU computes as it launches, and that is when torch leaves the interpreter free.
        self._while_launching: Callable[[], contextlib.AbstractContextManager] = (
            contextlib.nullcontext if embedding.is_cuda else lulls.awaiting_device
        )
        self._max_image_rows = shapes.bucket(model.max_image_tokens)
        features = embedding.new_zeros(self._max_image_rows, embedding.shape[1])
        self._vision = VisionPasses(model.vision_tower, features) if model.vision_tower else None
        max_probe_rows = max(_CROSS_CHECK_ROWS, settings.graph_max_tokens)
        taps = observer.taps if observer else [None] * len(self._distinct[0].layers)
        self._passes = DecoderPasses(
            self._distinct[0], features, taps, max_prompt_tokens, max_probe_rows
        )
        self._scheduler = self._passes.scheduler
        self.graphs = GraphCache(settings, capturer_for(self._device))
        self.pinned_products: list[str] = []

    def start(self, preambles: dict[Modality, Segment]) -> None:
        """Does all the one-time work, so that no request pays for it."""
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            linears = (linear for decoder in self._distinct for linear in decoder.linears())
            self.pinned_products = pin_varying_products(linears)
        for modality, preamble in preambles.items():
            self._passes.compute_preamble(self._decoders[modality], preamble)
        if on_gpu:
            self._cross_check_kernels()
            self._cross_check_indexer(min_page_budget(preambles.values()))
            torch.cuda.empty_cache()  # What loading and these checks left behind.
        if programs := self.graphs.wanted_at_start(list(self._programs())):
            for program in tqdm(programs, desc="Capturing graphs", unit=" layouts", mininterval=1):
                self.graphs.capture(program)
        if on_gpu:
            self._run_largest()

    def run(self, job: Job, audience: Audience | None = None) -> Outcome:
        letter_logits: dict[Segment, list[float]] = {}
        executions = []
        self._scheduler.add(job.segments)
        try:
            while not job.abandoned.is_set() and (step := self._scheduler.next_step()):
                with self._while_launching():
                    executions += self._launch(self._decoders[job.modality], step, audience)
                if answered := [piece.segment for piece in step if piece.gives_answer]:
                    with self._lulls.awaiting_device():  # The only wait.
                        logits = self._passes.logits[: len(answered)].tolist()
                    letter_logits.update(zip(answered, logits, strict=True))
        finally:
            self._scheduler.clear()
        return Outcome(letter_logits, executions, self._num_steps)

    def _launch(self, decoder: Decoder, step: Step, audience: Audience | None) -> list[Execution]:
        self._num_steps += 1
        rows = shapes.step_bucket(sum(piece.length for piece in step), len(step))
        watched = None
        if audience and self._observer:
            watched = WatchedStep(self._observer, audience, step, self._num_steps, decoder)

        with watched or contextlib.nullcontext():
            images = (piece.segment.image for piece in step if piece.start == 0)
            vision = [self._see(image) for image in images if image]
            if watched:
                watched.note_time()
            planned = self._passes.plan(decoder, step, rows)

            def load() -> None:
                self._passes.load(planned)
                if watched:
                    watched.arm(rows)

            execution = self.graphs.run(planned.program, load)
            if watched:
                watched.finish(planned, vision, execution)
        return [*vision, execution]

    def _see(self, image: Patches) -> Execution:
        assert self._vision
        rows = shapes.bucket(image.num_tokens)
        load = functools.partial(self._vision.load, image, rows)
        return self.graphs.run(self._vision.program(rows), load)

    def _programs(self) -> Iterator[Program]:
        """Every layout, largest first."""
        for rows in shapes.buckets_through(shapes.MAX_STEP_ROWS):
            yield from (self._passes.program(decoder, rows) for decoder in self._distinct)
            if self._vision and rows <= self._max_image_rows:
                yield self._vision.program(rows)

    def _cross_check_kernels(self) -> None:
        programs = [self._passes.program(self._distinct[0], _CROSS_CHECK_ROWS)]
        if self._vision:
            programs.append(self._vision.program(shapes.bucket(1)))
        with ops.cross_checking():
            for program in programs:
                program.load_probe(True)
                program.run_eagerly()

    def _cross_check_indexer(self, page_budget: int) -> None:
        """This also compiles every kernel that a sparse step or an attention map will need."""
        decoder, rows = self._distinct[0], _CROSS_CHECK_ROWS
        if not (layers := sorted(decoder.shape.attention_layers)):
            return
        for scorer in PageScorer:
            step = self._passes.probe(decoder, rows, True, Sparsity(page_budget, scorer))
            with ops.cross_checking():
                finished = self._passes.run_eagerly(decoder, step, rows)
        if self._observer:
            maps = AttentionMaps(finished, decoder.kv_heads)
            with ops.cross_checking():
                maps.compute(layers[0], torch.empty(maps.num_values, device=self._device))

    def _run_largest(self) -> None:
        """Reserves the most memory that an eager pass needs, and loads the lens's kernels."""
        decoder = self._distinct[0]
        self._passes.run_eagerly(decoder, [], shapes.MAX_STEP_ROWS)
        if self._observer:
            any_rows = decoder.letter_head
            decoder.lens(any_rows, self._passes.logits[: len(any_rows)])
        if self._vision:
            program = self._vision.program(self._max_image_rows)
            program.load_probe(True)
            program.run_eagerly()
        torch.cuda.synchronize()
