"""Runs a job's steps on the device. Only the engine thread may use it."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from tqdm import tqdm

from s1_engine.graphs.cache import GraphCache
from s1_engine.graphs.cuda import capturer_for
from s1_engine.graphs.program import Program
from s1_engine.inputs.jobs import Job
from s1_engine.inputs.patches import Patches
from s1_engine.loading.model import Model
from s1_engine.messages import Execution
from s1_engine.models.decoder import Decoder
from s1_engine.settings import Modality, Settings
from s1_engine.steps import shapes
from s1_engine.steps.decoder_passes import DecoderPasses
from s1_engine.steps.invariance import pin_varying_products
from s1_engine.steps.scheduler import Segment, Step
from s1_engine.steps.vision_passes import VisionPasses
from s1_kernels import ops

_CROSS_CHECK_ROWS = 256  # Enough for a state of several chunks, and questions after it.


class Outcome(NamedTuple):
    letter_logits: dict[Segment, list[float]]
    executions: list[Execution]


class Executor:
    def __init__(self, model: Model, settings: Settings, max_prompt_tokens: int) -> None:
        self._decoders = model.decoders
        self._distinct = list(
            {decoder.name: decoder for decoder in self._decoders.values()}.values()
        )
        embedding = self._distinct[0].embedding
        self._device = embedding.device
        self._max_image_rows = shapes.bucket(model.max_image_tokens)
        features = embedding.new_zeros(self._max_image_rows, embedding.shape[1])
        self._vision = VisionPasses(model.vision_tower, features) if model.vision_tower else None
        max_probe_rows = max(_CROSS_CHECK_ROWS, settings.graph_max_tokens)
        self._passes = DecoderPasses(self._distinct[0], features, max_prompt_tokens, max_probe_rows)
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
            torch.cuda.empty_cache()  # What loading and these checks left behind.
        if programs := self.graphs.wanted_at_start(list(self._programs())):
            for program in tqdm(programs, desc="Capturing graphs", unit=" layouts", mininterval=1):
                self.graphs.capture(program)
        if on_gpu:
            self._run_largest()

    def run(self, job: Job) -> Outcome:
        outcome = Outcome({}, [])
        self._scheduler.add(job.segments)
        try:
            while not job.abandoned.is_set() and (step := self._scheduler.next_step()):
                for piece in step:
                    if piece.segment.image and piece.start == 0:
                        outcome.executions.append(self._see(piece.segment.image))
                outcome.executions.append(self._decode(self._decoders[job.modality], step))
                if answered := [piece.segment for piece in step if piece.gives_answer]:
                    logits = self._passes.logits[: len(answered)].tolist()  # The only wait.
                    outcome.letter_logits.update(zip(answered, logits, strict=True))
        finally:
            self._scheduler.clear()
        return outcome

    def _see(self, image: Patches) -> Execution:
        assert self._vision
        rows = shapes.bucket(image.num_tokens)
        load = functools.partial(self._vision.load, image, rows)
        return self.graphs.run(self._vision.program(rows), load)

    def _decode(self, decoder: Decoder, step: Step) -> Execution:
        rows = shapes.step_bucket(sum(piece.length for piece in step), len(step))
        load = functools.partial(self._passes.load, step, rows)
        return self.graphs.run(self._passes.program(decoder, rows), load)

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

    def _run_largest(self) -> None:
        """Reserves the most memory that an eager pass needs."""
        self._passes.run_eagerly(self._distinct[0], [], shapes.MAX_STEP_ROWS)
        if self._vision:
            program = self._vision.program(self._max_image_rows)
            program.load_probe(True)
            program.run_eagerly()
        torch.cuda.synchronize()
