"""Launches steps on the device. One thread at a time may use it."""

import contextlib
import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from s1.v1 import decision_pb2 as pb
from s1_engine.core.messages import Sparsity
from s1_engine.core.settings import Settings
from s1_engine.models.decoder import Decoder
from s1_engine.models.vision import VisionTower
from s1_engine.runner.decoder_passes import DecoderPasses, Pass
from s1_engine.runner.graphs.cache import GraphCache
from s1_engine.runner.graphs.cuda import capturer_for
from s1_engine.runner.graphs.program import Layout, Program
from s1_engine.runner.headroom import bytes_for_kv_cache
from s1_engine.runner.invariance import choose_matmuls
from s1_engine.runner.kv_cache import KVCache
from s1_engine.runner.observer import Observer, StepHooks
from s1_engine.runner.packing import image_spans
from s1_engine.runner.sparse_attention import min_page_budget
from s1_engine.runner.staging import to_host
from s1_engine.runner.vision_passes import VisionPasses
from s1_engine.scheduler import shapes
from s1_engine.scheduler.scheduler import Batch, StepBudget
from s1_engine.scheduler.segments import Piece, Segment, Step
from s1_kernels import ops

_CROSS_CHECK_ROWS = 256  # This is room for a state of several chunks, and questions after it.
# Reading the weights and launching a step take about as long as computing this many rows.
_STEP_OVERHEAD_ROWS = {"cuda": 192, "cpu": 64}


@dataclass(frozen=True)
class Model:
    """All that the runner knows of what it serves."""

    decoders: dict[str, Decoder]  # The key is the decoder's name. They differ only in weights.
    vision_tower: VisionTower | None
    preambles: dict[Segment, str]  # Maps each preamble to the decoder that computes it.
    max_image_tokens: int
    max_prompt_tokens: int
    max_step_reads: int


class Launched(NamedTuple):
    number: int
    executions: list[list[pb.Execution]]  # There is a list for each job of the batch.
    # Waits on any thread for the head's outputs, float64 [reads, outputs], of each segment read.
    wait: Callable[[], dict[Segment, np.ndarray]]
    is_running: Callable[[], bool]
    after_answers: Callable[[], None]  # See `StepHooks`.
    was_late: bool  # The GPU had finished the step before, by the time that this one's graph came.


class ModelRunner:
    def __init__(self, model: Model, settings: Settings, observer: Observer) -> None:
        self.model, self._observer = model, observer
        self.steps_by_rows: Counter[int] = Counter()  # Rows are rounded up to a power of two.
        self.computed_tokens = self._num_steps = 0
        # These events mark the end of the last step but one, and of the last.
        self._begun: torch.cuda.Event | None = None
        self._done: torch.cuda.Event | None = None
        self._first = first = next(iter(model.decoders.values()))
        self._device = first.embedding.device
        self._on_gpu = self._device.type == "cuda"
        # A dummy prompt may fill a whole step, whatever the limit on requests.
        max_prompt_tokens = max(model.max_prompt_tokens, shapes.STEP_ROWS)
        max_dummy_rows = max(_CROSS_CHECK_ROWS, settings.graph_max_tokens)
        # A limit that the user has set must fit, and the default gives way.
        least = max_prompt_tokens if settings.max_prompt_tokens else shapes.STEP_ROWS
        free_bytes = bytes_for_kv_cache(first, settings, takes_images=bool(model.vision_tower))
        memory = settings.cache_mib << 20, free_bytes
        self.kv_cache = KVCache(
            first, model.preambles, (least, max_prompt_tokens), max_dummy_rows, *memory
        )
        self.graphs = GraphCache(settings, capturer_for(self._device))
        self.vision = None
        if tower := model.vision_tower:
            self.vision = VisionPasses(tower, model.max_image_tokens, first.embedding, self.graphs)
        max_reads = shapes.bucket(model.max_step_reads)
        features = self.vision.step_features if self.vision else None
        self.passes = DecoderPasses(
            first, self.kv_cache, observer.taps, features, max_prompt_tokens, max_reads
        )
        self.pinned_matmuls: list[str] = []
        # An eager step holds the interpreter for tens of milliseconds. So two large steps in graphs
        # are faster than one without, but many small ones are not.
        in_graph = min(self.graphs.max_rows, shapes.STEP_ROWS)
        batch_rows = in_graph if in_graph >= shapes.STEP_ROWS // 4 else shapes.STEP_ROWS
        image_token_rows = _image_token_rows(tower, first) if tower else 0
        self.budget = StepBudget(
            batch_rows, shapes.STEP_ROWS, shapes.MAX_STEP_ROWS, max_reads, image_token_rows
        )
        self.step_overhead_rows = _STEP_OVERHEAD_ROWS[self._device.type]

    def start(self) -> None:
        """Does all the one-time work, so that no request pays for it."""
        decoders = self.model.decoders
        if self._on_gpu:
            self.pinned_matmuls = choose_matmuls(x for d in decoders.values() for x in d.linears())
        for preamble, weights in self.model.preambles.items():
            self.passes.compute_preamble(decoders[weights], preamble)
        if self._on_gpu:
            self._cross_check_kernels()
            torch.cuda.empty_cache()  # This frees what loading and the checks left behind.
        if programs := self.graphs.wanted_at_start(list(self._programs())):
            for program in tqdm(programs, "Capturing graphs", unit=" layouts", disable=None):
                self.graphs.capture(program)
        if self._on_gpu:
            self._reserve_peak_memory()

    def run(self, batch: Batch) -> Launched:
        """Launches a step, and never waits for a GPU."""
        self._num_steps += 1
        self.computed_tokens += (rows := sum(piece.length for piece in batch.step))
        self.steps_by_rows[1 << (rows - 1).bit_length()] += 1
        decoder = self.model.decoders[batch.jobs[0].job.weights]
        with self._observer.step(batch, self._num_steps, decoder) as hooks:
            # A CPU computes as it launches, and that is when torch leaves the interpreter free.
            with contextlib.nullcontext() if self._on_gpu else self.awaiting_device(lambda: True):
                planned, vision, execution = self._launch(batch, decoder, hooks)
            spans, num_reads = {}, 0
            for piece in batch.step:
                if count := len(piece.reads):
                    spans[piece.segment] = slice(num_reads, num_reads := num_reads + count)
            on_host = to_host(self.passes.outputs[:num_reads])
            done = torch.cuda.current_stream(self._device).record_event() if self._on_gpu else None
            self._begun, self._done = self._done, done
            is_graph = execution.mode != pb.EXECUTION_MODE_EAGER
            was_late = bool(is_graph and self._begun and self._begun.query())
            hooks.after_decoder(planned, [run for own in vision for run in own], execution)

        def is_running() -> bool:
            try:
                return bool(done and not done.query())
            except RuntimeError:  # `wait` raises the device's error again.
                return False

        def wait() -> dict[Segment, np.ndarray]:
            if done and not done.query():
                with self.awaiting_device(is_running):
                    done.synchronize()
            outputs = on_host.astype(float)  # A long job must not keep each step's pinned memory.
            return {segment: outputs[span] for segment, span in spans.items()}

        runs = [[*own, execution] for own in vision]
        return Launched(self._num_steps, runs, wait, is_running, hooks.after_answers, was_late)

    def only_replays(self, batch: Batch) -> bool:
        """Says whether `run` would do little but replay a graph or two, for a batch of one job."""
        step, [(job, *_)] = batch.step, batch.jobs
        with_images = (piece for piece in step if piece.segment.images)
        images = [span.image for piece in with_images for span in image_spans(piece)]
        if job.sparsity or len(images) > 1 or not self._observer.is_brief(job):
            return False
        layouts = [Layout(job.weights, _rows(step))]
        if images and self.vision:
            layouts.append(self.vision.program(shapes.bucket(images[0].num_tokens)).layout)
        return all(map(self.graphs.has_whole, layouts))

    def awaiting_device(
        self, is_running: Callable[[], bool]
    ) -> contextlib.AbstractContextManager[None]:
        return self._observer.awaiting_device(is_running)

    def adopt_thread(self) -> None:
        """Keeps a thread that uses the device from making a CUDA context on another card."""
        if self._on_gpu:
            torch.cuda.set_device(self._device)

    def check_device(self) -> None:
        """Raises if an earlier error has cost the CUDA context."""
        if self._on_gpu:
            torch.cuda.current_stream(self._device).synchronize()

    def wait_until_begun(self) -> None:
        if self._begun:
            self._begun.synchronize()

    def wait_until_nearly_done(self) -> None:
        if self.passes.nearly_done:
            self.passes.nearly_done.synchronize()

    def close(self) -> None:
        """Gives the device's memory back, whoever still refers to the runner."""
        self.graphs.close()
        self._observer.close()
        vars(self).clear()
        gc.collect()  # Programs and the owners of their buffers refer to each other.
        torch.cuda.empty_cache()

    def _launch(
        self, batch: Batch, decoder: Decoder, hooks: StepHooks
    ) -> tuple[Pass, list[list[pb.Execution]], pb.Execution]:
        """Returns the decoder's pass, how each job's images ran, and how the decoder did."""
        vision = [self._run_vision(scheduled.pieces) for scheduled in batch.jobs]
        if any(vision):
            hooks.after_vision()
        planned = self.passes.plan(decoder, batch.step, rows := _rows(batch.step))

        def load() -> None:
            self.passes.load(planned)
            hooks.before_decoder(rows)

        return planned, vision, self.graphs.run(planned.program, load)

    def _run_vision(self, pieces: list[Piece]) -> list[pb.Execution]:
        return [run for piece in pieces for run in self.vision.run(piece)] if self.vision else []

    def _programs(self) -> Iterator[Program]:
        """Yields every layout's program, largest first."""
        max_image_rows = self.vision.max_rows if self.vision else 0
        for rows in shapes.buckets_through(max(shapes.STEP_ROWS, max_image_rows)):
            for decoder in self.model.decoders.values() if rows <= shapes.STEP_ROWS else ():
                yield self.passes.program(decoder, rows)
            if self.vision and rows <= max_image_rows:
                yield self.vision.program(rows)

    def _cross_check_kernels(self) -> None:
        """Holds the kernels against their twins. This also compiles those of sparse attention."""
        sparsities: list[Sparsity | None] = [None]
        if self._first.shape.attention_layers:
            budget = min_page_budget(self.model.preambles)
            scorers = pb.PAGE_SCORER_MEAN_KEY, pb.PAGE_SCORER_QUEST
            sparsities += (Sparsity(budget, scorer, dense_questions=False) for scorer in scorers)
        run = functools.partial(self.passes.run_eagerly, self._first, rows=_CROSS_CHECK_ROWS)
        for sparsity in sparsities:
            with ops.cross_checking():
                done = run(self.passes.dummy_step(self._first, _CROSS_CHECK_ROWS, True, sparsity))
        with ops.cross_checking():
            self._observer.warm_up(done)
            if self.vision:
                self.vision.program(shapes.bucket(1)).run_dummy(full=True)

    def _reserve_peak_memory(self) -> None:
        self.passes.run_eagerly(self._first, [], shapes.MAX_STEP_ROWS)
        if self.vision:
            self.vision.program(self.vision.max_rows).run_dummy(full=True)
        torch.cuda.synchronize()


def _rows(step: Step) -> int:
    return shapes.step_bucket(step[-1].first_row + step[-1].length, len(step))


def _image_token_rows(tower: VisionTower, decoder: Decoder) -> float:
    """Compares the matmuls of one token's patches in the tower with those of a decoder's row."""
    in_tower = (x for block in tower.blocks for x in (block.qkv, block.out, block.up, block.down))
    patch, row = (sum(x.weight.numel() for x in own) for own in (in_tower, decoder.linears()))
    return tower.merge**2 * patch / row
