"""Binds decoders to static buffers: one program for each decoder and bucket of rows."""

import functools
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from s1_engine.core.messages import EagerReason, Size, Sparsity
from s1_engine.inputs.pictures import Picture
from s1_engine.models.decoder import Decoder, DecoderBuffers
from s1_engine.models.layers import Stream
from s1_engine.models.mixers import Attention
from s1_engine.runner.graphs.program import Layout, Program, Stage
from s1_engine.runner.kv_cache import KVCache
from s1_engine.runner.packing import PackedStep, pack
from s1_engine.runner.sparse_attention import PageChooser
from s1_engine.runner.staging import Staging
from s1_engine.scheduler import shapes
from s1_engine.scheduler.segments import Segment, Step
from s1_engine.scheduler.step_builder import steps_for
from s1_kernels.tables import PathEntry, StepTables, Tap

_ONE_TOKEN_IMAGE = Picture(np.empty(0, np.uint8), Size(1, 1))
_NEARLY_DONE = 0.75  # Of the layers. The rest take about as long as preparing a like step does.


class Pass(NamedTuple):
    """One step, ready to be loaded and launched."""

    step: Step
    packed: PackedStep
    buffers: DecoderBuffers
    program: Program


class DecoderPasses:
    """Decoders that differ from `first` only in their weights share its buffers and carries."""

    def __init__(
        self, first: Decoder, carries: KVCache, taps: Sequence[Tap | None], max_prompt_tokens: int
    ) -> None:
        device, rows = first.embedding.device, shapes.MAX_STEP_ROWS
        self._spatial = first.rotary.is_spatial
        self._carries, self._taps = carries, taps
        self._programs: dict[Layout, Program] = {}
        self._buffers = functools.cache(self._view_buffers)
        self._probe_parent: Segment | None = None
        # Every pass records it, and being external, so does every replay.
        self.nearly_done = torch.cuda.Event(external=True) if device.type == "cuda" else None

        self._last_queries = {
            index: first.embedding.new_empty(shapes.max_chunks(rows), mixer.heads, mixer.dim)
            for index, mixer in enumerate(layer.mixer for layer in first.layers)
            if isinstance(mixer, Attention) and taps[index]
        }
        longest_path = shapes.pages_for(max_prompt_tokens) + shapes.SEGMENTS_IN_A_PROMPT
        path_shape = (shapes.MAX_SEGMENTS * longest_path, len(PathEntry._fields))
        self._longest_paths = np.empty(path_shape, np.int32).data
        self._staging = Staging(self._blank(rows), device)
        width, dtype = first.embedding.shape[1], first.embedding.dtype
        self.image_features = first.embedding.new_zeros(rows, width)
        self._stream = Stream.allocate(rows, width, dtype, device)
        self._answers = Stream.allocate(shapes.MAX_SEGMENTS, width, torch.float32, device)
        zeros = functools.partial(torch.zeros, dtype=torch.float32, device=device)
        self._turns = zeros(rows, 2, len(first.rotary.frequencies))
        self._variances = zeros(len(first.layers), rows)
        self.logits = zeros(shapes.MAX_SEGMENTS, len(first.letter_head))

    def program(self, decoder: Decoder, rows: int) -> Program:
        layout = Layout(decoder.name, rows)
        if layout not in self._programs:
            self._programs[layout] = self._build(decoder, self._buffers(rows))
        return self._programs[layout]

    def plan(self, decoder: Decoder, step: Step, rows: int) -> Pass:
        """A step's segments all have the same sparsity."""
        packed, buffers = pack(step, rows, self._spatial), self._buffers(rows)
        if not step or not step[0].segment.sparsity:
            return Pass(step, packed, buffers, self.program(decoder, rows))
        chooser = PageChooser(step, packed, buffers.tables, decoder.kv_heads)
        buffers = replace(buffers, page_chooser=chooser)
        program = replace(self._build(decoder, buffers), eager_reason=EagerReason.SPARSE_ATTENTION)
        return Pass(step, packed, buffers, program)

    def load(self, planned: Pass) -> None:
        self._staging.upload(planned.packed)

    def run_eagerly(self, decoder: Decoder, step: Step, rows: int) -> Pass:
        self.load(planned := self.plan(decoder, step, rows))
        planned.program.run_eagerly()
        return planned

    def compute_preamble(self, decoder: Decoder, preamble: Segment) -> None:
        """Its carry stays for good. Probes continue from one, as requests do."""
        [step] = steps_for([preamble], self._carries.preamble_pools.pop(preamble))
        self.run_eagerly(decoder, step, shapes.bucket(len(preamble.tokens)))
        self._probe_parent = preamble

    def probe(self, decoder: Decoder, rows: int, full: bool, sparsity: Sparsity | None) -> Step:
        """One short question; or a state and as many questions as fit, filling every row."""
        for carry in (*self._carries.scratch_pages, *self._carries.scratch_slots):
            carry.zero_()
        draw = random.Random(2 * rows + full)
        tokens = draw.choices(range(len(decoder.embedding)), k=rows)
        if full:
            cuts = sorted(draw.sample(range(rows // 2, rows), shapes.max_segments(rows) - 1))
            state = Segment(tokens[: cuts[0]], self._probe_parent, image=_ONE_TOKEN_IMAGE)
            spans = zip(cuts, [*cuts[1:], rows], strict=True)
            segments = [state, *(Segment(tokens[a:b], state, is_question=True) for a, b in spans)]
        else:
            segments = [Segment(tokens[: rows // 3], is_question=True)]
        for segment in segments:
            segment.sparsity = sparsity
        [step] = steps_for(segments, self._carries.scratch_pool)
        return step

    def _blank(self, rows: int) -> PackedStep:
        return pack([], rows, self._spatial)._replace(paths=self._longest_paths)

    def _view_buffers(self, rows: int) -> DecoderBuffers:
        tokens, image_rows, positions, answer_rows, *tables = self._staging.views(self._blank(rows))
        return DecoderBuffers(
            tokens=tokens,
            image_rows=image_rows,
            positions=positions,
            answer_rows=answer_rows,
            tables=StepTables(*tables),
            image_features=self.image_features,
            carries=self._carries.by_layer,
            turns=self._turns[:rows],
            stream=self._stream.first(rows),
            answers=self._answers,
            variances=self._variances[:, :rows],
            logits=self.logits,
            taps=self._taps,
            last_queries=self._last_queries,
        )

    def _build(self, decoder: Decoder, buffers: DecoderBuffers) -> Program:
        rows = len(buffers.tokens)
        layers = [
            Stage(
                functools.partial(decoder.run_layer, index, buffers),
                is_attention=isinstance(layer.mixer, Attention),
            )
            for index, layer in enumerate(decoder.layers)
        ]
        if self.nearly_done:
            layers.insert(int(_NEARLY_DONE * len(layers)), Stage(self.nearly_done.record))
        return Program(
            Layout(decoder.name, rows),
            stages=[
                Stage(functools.partial(decoder.embed, buffers)),
                *layers,
                Stage(functools.partial(decoder.read_out, buffers)),
            ],
            load_probe=functools.partial(self._load_probe, decoder, rows),
            # A step reads all the pages that it writes, but leaves slots for later steps.
            outputs=[self._answers.normed, self.logits, *self._carries.scratch_slots],
            layer_traces=buffers.variances,
        )

    def _load_probe(self, decoder: Decoder, rows: int, full: bool) -> None:
        self._staging.upload(pack(self.probe(decoder, rows, full, None), rows, self._spatial))
