"""Records every layer's last row while a stock Transformers model generates. Needs no server."""

from contextlib import ExitStack
from functools import partial

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from s1_telemetry import Record, Recorder

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "<|im_start|>User: What is the capital of France?<end_of_utterance>\nAssistant:"


def emit_last_row(
    recorder: Recorder, layer: int, _: object, __: object, hidden: torch.Tensor
) -> None:
    recorder.emit(hidden[0, -1], {"layer": layer})


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32).to(device)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)

    records: list[Record] = []
    with Recorder(records.append, drain_policy="step_gated") as recorder, ExitStack() as hooks:
        # One forward pass is one step, even if it fails. None of these hooks waits for the GPU.
        hook = hooks.enter_context
        hook(model.register_forward_pre_hook(lambda *_: recorder.begin_step()))
        hook(model.register_forward_hook(lambda *_: recorder.allow_flush_step(), always_call=True))
        for index, layer in enumerate(model.model.text_model.layers):
            hook(layer.register_forward_hook(partial(emit_last_row, recorder, index)))
        tokens = model.generate(**prompt, max_new_tokens=6, do_sample=False)

    for step, token in enumerate(tokens[0, prompt.input_ids.shape[1] :], 1):
        norms = [
            f"layer {record.metadata['layer']}: {record.tensor.norm():5.0f}"
            for record in records
            if record.step == step and record.metadata["layer"] % 10 == 0
        ]
        print(f"{tokenizer.decode(token)!r:12}", *norms, sep="   ")


if __name__ == "__main__":
    main()
