"""The language model's forward pass over one packed step. A Llama has attention layers only."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from s1_engine.core.messages import LayerType, ModelShape
from s1_engine.models.layers import Linear, Norm, Rotary, Stream
from s1_engine.models.mixers import Attention, Carry, DeltaNet, MixerStep
from s1_engine.runner.packing import NO_IMAGE
from s1_engine.runner.sparse_attention import PageChooser
from s1_kernels import ops
from s1_kernels.tables import StepTables, Tap


@dataclass(frozen=True)
class DecoderBuffers:
    """All that a pass reads and writes. The first four are described in PackedStep."""

    tokens: Tensor
    image_rows: Tensor
    positions: Tensor
    answer_rows: Tensor
    tables: StepTables
    image_features: Tensor  # [image tokens, width]
    carries: list[Carry]
    turns: Tensor
    stream: Stream  # Every row.
    answers: Stream  # The answer rows, all in fp32.
    variances: Tensor  # [layers, rows]: the mean square of each layer's output
    logits: Tensor  # [answer rows, letters]
    taps: Sequence[Tap | None]  # On each layer's output.
    last_queries: dict[int, Tensor]  # [chunks, heads, dim] for each attention layer that has a tap
    page_chooser: PageChooser | None = None  # In a sparse step.

    def for_mixer(self, layer: int) -> MixerStep:
        choose = functools.partial(self.page_chooser.choose, layer) if self.page_chooser else None
        last_queries = self.last_queries.get(layer)
        return MixerStep(self.carries[layer], self.tables, self.turns, last_queries, choose)


@dataclass(frozen=True)
class Layer:
    mixer: Attention | DeltaNet
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    next_norm: Norm  # The next layer's input norm, or the final one: it fuses with the last add.

    def finish(self, x: Tensor, stream: Stream, variances: Tensor, tap: Tap | None) -> None:
        """Adds the MLP of `x` to the stream, which then holds the layer's output."""
        update = self.down(self.gate_up(x))
        self.next_norm.add(update, stream, variances[: len(x)], tap)


@dataclass(frozen=True)
class Decoder:
    name: str
    embedding: Tensor
    rotary: Rotary
    first_norm: Norm
    layers: list[Layer]
    letter_head: Tensor  # fp32 [letters, width]: the only rows of the output head that are read

    @functools.cached_property
    def shape(self) -> ModelShape:
        types = (
            LayerType.ATTENTION if isinstance(layer.mixer, Attention) else LayerType.DELTANET
            for layer in self.layers
        )
        row = self.embedding[0]
        return ModelShape(tuple(types), len(row), str(row.dtype).removeprefix("torch."), row.nbytes)

    @functools.cached_property
    def kv_heads(self) -> int:
        mixers = (layer.mixer for layer in self.layers)
        return next((mixer.kv_heads for mixer in mixers if isinstance(mixer, Attention)), 0)

    def embed(self, step: DecoderBuffers) -> None:
        text = self.embedding.index_select(0, step.tokens)
        image = step.image_features.index_select(0, step.image_rows.clamp(min=0))
        step.turns.copy_(self.rotary.turns(step.positions))
        step.stream.residual.zero_()
        embedded = torch.where(step.image_rows[:, None] == NO_IMAGE, text, image)
        self.first_norm.add(embedded, step.stream)

    def run_layer(self, index: int, step: DecoderBuffers) -> None:
        layer, stream = self.layers[index], step.stream
        mixed = layer.mixer(stream.normed, step.for_mixer(index))
        layer.mlp_norm.add(mixed, stream)
        x, tap = stream.normed, step.taps[index]
        if index == len(self.layers) - 1:  # Nothing reads the other rows again.
            torch.index_select(stream.residual, 0, step.answer_rows, out=step.answers.residual)
            x, stream = x.index_select(0, step.answer_rows), step.answers
            tap = tap and replace(tap, rows=step.answer_rows)
        layer.finish(x, stream, step.variances[index], tap)

    def read_out(self, step: DecoderBuffers) -> None:
        ops.head_logits(step.answers.normed, self.letter_head, step.logits)

    def run_skipped_rows(self, step: DecoderBuffers) -> None:
        """After a pass, finishes the last layer for every row, for its tap to see."""
        self.layers[-1].finish(step.stream.normed, step.stream, step.variances[-1], step.taps[-1])

    def lens(self, hidden: Tensor, logits: Tensor) -> None:
        """Reads out any layer's fp32 output [rows, width] as if it were the last layer's."""
        final = self.layers[-1].next_norm
        normed = F.rms_norm(hidden, hidden.shape[1:], final.weight, final.eps)
        ops.head_logits(normed, self.letter_head, logits)

    def linears(self) -> Iterator[Linear]:
        for layer in self.layers:
            yield from (layer.mixer.project, layer.mixer.out, layer.gate_up, layer.down)
