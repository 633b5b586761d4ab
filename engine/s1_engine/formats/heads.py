"""The heads that formats share."""

from collections.abc import Iterable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from s1_engine.core.errors import LoadError
from s1_engine.formats.base import HeadWeights
from s1_engine.inputs.tokenizer import PlainTokenizer
from s1_kernels import ops


class LinearHead(NamedTuple):
    weight: Tensor  # fp32 [outputs, width]

    @property
    def num_outputs(self) -> int:
        return len(self.weight)

    def __call__(self, hidden: Tensor, out: Tensor) -> None:
        ops.head_logits(hidden, self.weight, out)


class PointerHead(NamedTuple):
    """Gives each row a query and then a key, since a row does not know which it is read for."""

    weight: Tensor  # fp32 [2 * dim, width]
    bias: Tensor
    layer_norm: tuple[Tensor, Tensor] | None  # Its weight and bias, if the rows pass one first.

    @property
    def num_outputs(self) -> int:
        return len(self.weight)

    def __call__(self, hidden: Tensor, out: Tensor) -> None:
        if self.layer_norm:
            hidden = F.layer_norm(hidden, hidden.shape[1:], *self.layer_norm)
        out.copy_(ops.pinned_linear(hidden, self.weight, self.bias))


def label_head(
    labels: Iterable[str], tokenizer: PlainTokenizer, weights: HeadWeights
) -> LinearHead:
    """Gives each label's logit as the next token, and computes no other row of the LM head."""
    encoded = tokenizer.encode([(label,) for label in labels])
    if any(len(each.ids) != 1 for each in encoded):
        raise LoadError("the tokenizer does not have one token for each option's label")
    return LinearHead(weights.lm_head_rows([each.ids[0] for each in encoded]))
