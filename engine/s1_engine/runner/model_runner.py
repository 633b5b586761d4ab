"""Launches steps on the device. Only the engine thread may use it."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from tqdm import tqdm

from s1_engine.core.messages import Execution, PageScorer, Sparsity
from s1_engine.core.settings import Modality, Settings
from s1_engine.loading.model import Model
from s1_engine.observing.attention_maps import AttentionMaps
from s1_engine.observing.idle_gate import IdleGate
from s1_engine.observing.observer import Observer
from s1_engine.observing.request_subscribers import RequestSubscribers
from s1_engine.observing.watched_step import WatchedStep
from s1_engine.runner.decoder_passes import DecoderPasses
from s1_engine.runner.graphs.cache import GraphCache
from s1_engine.runner.graphs.cuda import capturer_for
from s1_engine.runner.graphs.program import Program
from s1_engine.runner.invariance import pin_varying_products
from s1_engine.runner.kv_cache import KVCache
from s1_engine.runner.packing import image_tokens
from s1_engine.runner.sparse_attention import min_page_budget
from s1_engine.runner.staging import to_host
from s1_engine.runner.vision_passes import VisionPasses
from s1_engine.scheduler import shapes
from s1_engine.scheduler.scheduler import Batch, StepRows
from s1_engine.scheduler.segments import Carry, Piece, Segment
from s1_kernels import ops

_CROSS_CHECK_ROWS = 256  # Enough for a state of several chunks, and questions after it.


class Launched(NamedTuple):
    number: int
    by_share: list[list[Execution]]
    wait: Callable[[], dict[Segment, list[float]]]  # For each answer's logits, on any thread.


class ModelRunner:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        preambles: dict[Modality, Segment],
        max_prompt_tokens: int,
        observer: Observer | None,
        lulls: IdleGate,
    ) -> None:
        self._preambles, self._observer, self._lulls = preambles, observer, lulls
        self._num_steps = 0
        self.steps_by_rows: Counter[int] = Counter()  # Any thread may copy it.
        max_prompt_tokens = max(max_prompt_tokens, shapes.STEP_ROWS)  # Probes fill a step.
        self._decoders = model.decoders
        self._distinct = list(
            {decoder.name: decoder for decoder in self._decoders.values()}.values()
        )
        first = self._distinct[0]
        self._device = first.embedding.device
        self._max_image_rows = shapes.bucket(model.max_image_tokens)
        features = first.embedding.new_zeros(self._max_image_rows, first.embedding.shape[1])
        self._vision = VisionPasses(model.vision_tower, features) if model.vision_tower else None
        # The features of images that span steps: other images may come between their pieces.
        self._cut_images: WeakKeyDictionary[Carry, Tensor] = WeakKeyDictionary()
        max_probe_rows = max(_CROSS_CHECK_ROWS, settings.graph_max_tokens)
        carries = KVCache(
            first, preambles.values(), max_prompt_tokens, max_probe_rows, settings.cache_mib << 20
        )
        self.pool = carries.pool
        taps = observer.taps if observer else [None] * len(first.layers)
        self._passes = DecoderPasses(first, carries, taps, max_prompt_tokens)
        self.graphs = GraphCache(settings, capturer_for(self._device))
        self.pinned_products: list[str] = []
        # An eager step holds the interpreter for tens of milliseconds. So two large steps in graphs
        # are faster than one without, but many small ones are not.
        in_graph = min(self.graphs.max_rows, shapes.STEP_ROWS)
        gathered = in_graph if in_graph >= shapes.STEP_ROWS // 4 else shapes.STEP_ROWS
        self.step_rows = StepRows(gathered, shapes.STEP_ROWS, shapes.MAX_STEP_ROWS)

    def start(self) -> None:
        """Does all the one-time work, so that no request pays for it."""
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            linears = (linear for decoder in self._distinct for linear in decoder.linears())
            self.pinned_products = pin_varying_products(linears)
        for modality, preamble in self._preambles.items():
            self._passes.compute_preamble(self._decoders[modality], preamble)
        if on_gpu:
            self._cross_check_kernels()
            self._cross_check_indexer(min_page_budget(self._preambles.values()))
            torch.cuda.empty_cache()  # What loading and these checks left behind.
        if programs := self.graphs.wanted_at_start(list(self._programs())):
            for program in tqdm(programs, "Capturing graphs", unit=" layouts", disable=None):
                self.graphs.capture(program)
        if on_gpu:
            self._run_largest()

    def run(self, batch: Batch, audiences: Sequence[RequestSubscribers | None]) -> Launched:
        """`audiences` has an entry for each of the batch's shares. Never waits for a GPU."""
        self._num_steps += 1
        self.steps_by_rows[sum(piece.length for piece in batch.step)] += 1
        on_gpu = self._device.type == "cuda"
        # A CPU computes as it launches, and that is when torch leaves the interpreter free.
        with contextlib.nullcontext() if on_gpu else self._lulls.awaiting_device():
            by_share = self._launch(batch, audiences)
        answered = [piece.segment for piece in batch.step if piece.gives_answer]
        logits = to_host(self._passes.logits[: len(answered)])
        done = torch.cuda.current_stream().record_event() if on_gpu else None

        def wait() -> dict[Segment, list[float]]:
            if done:
                with self._lulls.awaiting_device():
                    done.synchronize()
            return dict(zip(answered, logits.tolist(), strict=True))

        return Launched(self._num_steps, by_share, wait)

    def adopt_thread(self) -> None:
        """For one that will wait for steps, which must not make a context on another card."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def check_device(self) -> None:
        """Raises after an error that has cost the CUDA context: each later call repeats that."""
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def wait_until_nearly_done(self) -> None:
        if self._passes.nearly_done:
            self._passes.nearly_done.synchronize()

    def _launch(
        self, batch: Batch, audiences: Sequence[RequestSubscribers | None]
    ) -> list[list[Execution]]:
        step, shares = batch
        decoder = self._decoders[shares[0].job.modality]
        rows = shapes.step_bucket(step[-1].first_row + step[-1].length, len(step))
        watched = None
        if self._observer and any(audiences):
            parts = [(a, share.pieces) for a, share in zip(audiences, shares, strict=True) if a]
            watched = WatchedStep(self._observer, parts, self._num_steps, decoder)

        with watched or contextlib.nullcontext():
            vision = [[run for p in share.pieces if (run := self._see(p))] for share in shares]
            if watched:
                watched.note_time()
            planned = self._passes.plan(decoder, step, rows)

            def load() -> None:
                self._passes.load(planned)
                if watched:
                    watched.arm(rows)

            execution = self.graphs.run(planned.program, load)
            if watched:
                watched.finish(planned, [run for own in vision for run in own], execution)
        return [[*own, execution] for own in vision]

    def _see(self, piece: Piece) -> Execution | None:
        """Puts a piece's image features in its rows of the step. Gives the tower's pass, if any."""
        image, tokens, execution = piece.segment.image, image_tokens(piece), None
        if not (image and tokens):
            return None
        assert self._vision
        if (features := self._cut_images.pop(piece.segment.carry, None)) is None:
            rows, features = shapes.bucket(image.num_tokens), self._vision.features
            load = functools.partial(self._vision.load, image, rows)
            execution = self.graphs.run(self._vision.program(rows), load)
        if tokens.stop < image.num_tokens:
            self._cut_images[piece.segment.carry] = features[: image.num_tokens].clone()
        own = self._passes.image_features[piece.first_row :][: len(tokens)]
        own.copy_(features[tokens.start : tokens.stop])
        return execution

    def _programs(self) -> Iterator[Program]:
        """Every layout, largest first."""
        for rows in shapes.buckets_through(max(shapes.STEP_ROWS, self._max_image_rows)):
            if rows <= shapes.STEP_ROWS:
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
            maps = AttentionMaps(finished, step, decoder.kv_heads)
            with ops.cross_checking():
                maps.compute(layers[0], self._passes.logits.new_empty(maps.num_values))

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
