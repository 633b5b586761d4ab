"""Hands a model its tensors on the device, with an adapter merged in fp32 and rounded once."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from s1_engine.loading.lora import Adapter
from s1_engine.loading.tensors import Tensors
from s1_engine.models.layers import Linear


@dataclass
class MergedWeights:
    """Copies made with `dataclasses.replace` for other adapters share what neither adapts."""

    base: Tensors
    device: torch.device
    dtype: torch.dtype
    on_read: Callable[[], object]
    adapter: Adapter | None = None
    unadapted: dict[tuple[str, ...], Linear] = field(default_factory=dict)

    def fp32(self, name: str) -> Tensor:
        self.on_read()
        return self.base.read(name, self.device)

    def merged(self, module: str) -> Tensor:
        weight = self.fp32(f"{module}.weight")
        if self.adapter and self.adapter.adapts(module):
            weight += self.adapter.update(module, self.device)
        return weight.to(self.dtype)

    def linear(self, *modules: str) -> Linear:
        if self.adapter and any(map(self.adapter.adapts, modules)):
            return self._stack(modules)
        if modules not in self.unadapted:
            self.unadapted[modules] = self._stack(modules)
        return self.unadapted[modules]

    def _stack(self, modules: tuple[str, ...]) -> Linear:
        bias = None
        if f"{modules[0]}.bias" in self.base.shapes:
            bias = torch.cat([self.fp32(f"{module}.bias") for module in modules]).to(self.dtype)
        return Linear(torch.cat([self.merged(module) for module in modules]), bias)
