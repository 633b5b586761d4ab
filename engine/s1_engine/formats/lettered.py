"""What the cua and smolvlm formats share: lettered options, and an adapter for each modality."""

import string
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from s1_engine.core.errors import LoadError
from s1_engine.core.messages import Option, Question
from s1_engine.core.settings import MODALITIES, Modality
from s1_engine.formats.base import DecisionFormat, LmHeadRows
from s1_engine.formats.heads import LinearHead, label_head

LETTERS = string.ascii_uppercase
ADAPTER_FOLDERS: dict[Modality, str] = {"image": "multimodal", "text": "text"}
_ADAPTER_CONFIG = "adapter_config.json"


def lettered(question: Question) -> Iterator[tuple[str, Option]]:
    return zip(LETTERS[: len(question.options)], question.options, strict=True)


class LetteredFormat(DecisionFormat):
    modalities = MODALITIES
    max_options = len(LETTERS)
    is_tokenized_whole = True
    labels: Sequence[str] = LETTERS  # The model would write one of these next.

    def adapter(self, modality: Modality) -> Path | None:
        if not (root := self.folders.adapter):
            return None
        for folder in (root / ADAPTER_FOLDERS[modality], root):
            if (folder / _ADAPTER_CONFIG).is_file():
                return folder
        raise LoadError(
            f"{root} has no adapter for {modality} requests: "
            f"neither {ADAPTER_FOLDERS[modality]}/{_ADAPTER_CONFIG} nor {_ADAPTER_CONFIG}"
        )

    def model_name(self, checkpoint: str, modality: Modality) -> str:
        return f"{checkpoint}:{ADAPTER_FOLDERS[modality]}"

    def head(self, lm_head_rows: LmHeadRows, device: str) -> LinearHead:
        return label_head(self.labels, self.tokenizer, lm_head_rows)

    def logits(self, question: Question, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return outputs[0][..., 0, : len(question.options)]
