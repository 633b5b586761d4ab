"""The heads that formats share."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from s1_engine.core.errors import LoadError
from s1_engine.formats.base import LmHeadRows
from s1_engine.inputs.tokenizer import PlainTokenizer
from s1_kernels import ops


class LinearHead(NamedTuple):
    weight: Tensor  # fp32 [outputs, width]

    @property
    def num_outputs(self) -> int:
        return len(self.weight)

    def __call__(self, hidden: Tensor, out: Tensor) -> None:
        ops.head_logits(hidden, self.weight, out)


def label_head(
    labels: Iterable[str], tokenizer: PlainTokenizer, lm_head_rows: LmHeadRows
) -> LinearHead:
    """Gives each label's logit as the next token, and computes no other row of the LM head."""
    encoded = tokenizer.encode([(label,) for label in labels])
    if any(len(each.ids) != 1 for each in encoded):
        raise LoadError("the tokenizer does not have one token for each option's label")
    return LinearHead(lm_head_rows([each.ids[0] for each in encoded]))
