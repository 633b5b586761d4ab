"""What the engine asks of a decision format. The defaults suit a text model with one adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from s1.v1 import decision_pb2 as pb
from s1_engine.core.messages import Question, Request
from s1_engine.core.settings import Modality
from s1_engine.formats.answers import choice_confidence, score_confidence
from s1_engine.inputs import token_limits
from s1_engine.inputs.parts import Parts, Prompt
from s1_engine.inputs.tokenizer import PlainTokenizer
from s1_engine.models.decoder import Head
from s1_engine.scheduler.segments import Segment


class HeadWeights(NamedTuple):
    """What a head is made from. All is in fp32, and on the model's device."""

    lm_head_rows: Callable[[list[int]], Tensor]
    own: Mapping[str, Tensor]  # These are the tensors that `head_shapes` names.


class Folders(NamedTuple):
    """The local folders of `--model` and `--adapter`. A model may hold an adapter of its own."""

    model: Path
    adapter: Path | None

    def find(self, *names: str) -> Path | None:
        """Returns the first of these files, looking in the adapter's folder first."""
        paths = (folder / name for folder in reversed(self) if folder for name in names)
        return next(filter(Path.exists, paths), None)


class DecisionFormat(ABC):
    """Knows a family of checkpoints: their files, their prompt, and how an answer is read.

    The constructor may set the attributes below, from the markers and any JSON file. It runs
    before the weights are downloaded.
    """

    markers: ClassVar[tuple[str, ...]] = ()  # Any of these files identifies its checkpoints.
    subfolders: ClassVar[tuple[str, ...]] = ()  # No other folder of a repository is downloaded.
    # The fingerprint covers the markers, and these other files that it reads, such as a head's.
    own_files: tuple[str, ...] = ()
    alias = ""  # An HTTP request may name the model so.
    modalities: tuple[Modality, ...] = ("text",)
    max_images = 1
    max_options: int
    max_state_tokens = 0  # Unless 0, it bounds a state's tokens, without its images'.
    question_tokens_in_state = 0  # That bound leaves out this many, which end every state.
    max_prompt_tokens: int | None = None  # The makers' limit, which `--max-prompt-tokens` lowers.
    max_step_reads = 64  # One step reads at most this many rows, and longer work takes more steps.
    # The makers' pixel budget replaces the image processor's, and `--max-pixels` only lowers it.
    max_pixels: int | None = None
    # The base's weights come from this hub id and revision, or with `--adapter` from `--model`.
    base_model: tuple[str, str | None] | None = None
    vision_folder: Path | None = None  # A tower's config, processor and weights may lie apart here.
    tokenizer_folder: Path | None = None  # By default the tokenizer lies beside the weights.
    # If the makers tokenize a prompt whole, the reference does too, and so checks the parts' cuts.
    is_tokenized_whole = False
    tokenizer: PlainTokenizer  # The loader binds it before it asks for a prompt or a head.

    def __init__(self, folders: Folders) -> None:
        self.folders = folders

    @classmethod
    def recognises(cls, folders: Folders) -> bool:
        return bool(folders.find(*cls.markers))

    def bind(self, tokenizer: PlainTokenizer) -> None:
        """Refuses a tokenizer that would not give the makers' prompt."""
        self.tokenizer = tokenizer

    def adapter(self, modality: Modality) -> Path | None:
        """Returns the folder of the LoRA adapter that answers this kind of request."""
        return self.folders.adapter

    def pixel_budget(self, max_pixels: int | None) -> int | None:
        """Returns the budget under this `--max-pixels`, or None if it is left to the checkpoint."""
        return min(filter(None, (max_pixels, self.max_pixels)), default=None)

    def model_name(self, checkpoint: str, modality: Modality) -> str:
        """Returns what responses call the model, given the checkpoint's id or folder name."""
        return checkpoint

    def preamble(self, modality: Modality) -> Parts:
        """Returns what every prompt begins with. It is computed once, at start-up."""
        return ()

    def check(self, request: Request, limits: pb.Limits) -> None:
        """Refuses what the attributes above allow, but the format cannot take."""
        # Rendering a megabyte of items would take seconds, and each is at least one token.
        if request.is_json:
            token_limits.check_state(request, request.text.count(", "), limits, "at least ")

    @abstractmethod
    def prompts(self, request: Request) -> list[Prompt]:
        """Returns one for each question. Render a shared state once, since it may be large."""

    def head_shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        """Names the tensors that the head has of its own, for a model of this width."""
        return {}

    def stored_head(self) -> tuple[Path, Mapping[str, Tensor]]:
        """Returns the file of those tensors, and what it holds. The loader checks them."""
        raise NotImplementedError

    @abstractmethod
    def head(self, weights: HeadWeights) -> Head: ...

    @abstractmethod
    def logits(self, question: Question, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the options' logits [..., options], with any temperature applied.

        `outputs` has the head's [..., reads, num_outputs] for each question segment. The logit lens
        calls this too, with a leading axis of layers.
        """

    def confidence(self, question: Question, probabilities: Sequence[float]) -> float:
        """There are at least two probabilities."""
        return (score_confidence if question.type == "score" else choice_confidence)(probabilities)

    def input_tokens(self, question_segments: Sequence[Segment]) -> int:
        """Counts a request's tokens as the makers' own server does."""
        return sum(segment.prompt_tokens for segment in question_segments)
