"""What the cua and smolvlm formats share: lettered options, and an adapter for each modality.

Their models know only choices, so a noul is a choice of No and Yes, and a score one of its levels.
"""

import string
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from s1.v1 import decision_pb2 as pb
from s1_engine.core.errors import InvalidRequest, LoadError
from s1_engine.core.messages import Option, Question, Request
from s1_engine.core.settings import MODALITIES, Modality
from s1_engine.formats.base import DecisionFormat, HeadWeights
from s1_engine.formats.heads import LinearHead, label_head

LETTERS = string.ascii_uppercase
ADAPTER_FOLDERS: dict[Modality, str] = {"image": "multimodal", "text": "text"}
_ADAPTER_CONFIG = "adapter_config.json"


def lettered(question: Question) -> Iterator[tuple[str, Option]]:
    """Yields each option with its letter, and with the label that the model should read."""
    for index, option in enumerate(question.options):
        label = option.label
        if question.type == "noul":
            label = ": ".join(filter(None, [("No", "Yes")[index], label]))
        elif not label and not option.element_id:  # A form's element may well have no label.
            label = option.id
        yield LETTERS[index], option if label is option.label else option._replace(label=label)


class LetteredFormat(DecisionFormat):
    subfolders = tuple(ADAPTER_FOLDERS.values())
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

    def check(self, request: Request, limits: pb.Limits) -> None:
        if request.is_state_empty:
            raise InvalidRequest("state_json", "is empty")

    def head(self, weights: HeadWeights) -> LinearHead:
        return label_head(self.labels, self.tokenizer, weights)

    def logits(self, question: Question, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return outputs[0][..., 0, : len(question.options)]
