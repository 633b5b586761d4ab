"""Dense Qwen3: a Llama that norms each head's queries and keys."""

from typing import Any

from s1_engine.models.architecture import require
from s1_engine.models.llama import Llama


class Qwen3(Llama):
    has_qk_norm = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for layer_type in config.layer_types:
            require("a layer's type", layer_type, "full_attention")
