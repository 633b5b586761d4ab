"""Random stock instruct models, each with a chat template in its family's style."""

import torch
from tokenizers import processors
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Qwen3Config

from support import checkpoints, deciders

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_TEMPLATE = (
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
)
LLAMA_TEMPLATE = (
    "{{ bos_token }}<|header|>system\n\nBe brief.<|eot_id|>"
    "<|header|>user\n\n{{ messages[0].content | trim }}<|eot_id|><|header|>assistant{{ '\\n\\n' }}"
)
# The three bands of Llama 3's scaling all fall within a short prompt.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_SMALL = {
    "vocab_size": 1300,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 40,
    "max_position_embeddings": 131_072,
}


def write_llama(folder, device="cpu", dtype=torch.float32, **changes):
    """As Llama 3's does, its tokenizer would add a BOS beside the template's."""
    backend = checkpoints.train_tokenizer(deciders.PAIRS).backend_tokenizer
    backend.add_special_tokens([bos := "<|begin_of_text|>", "<|header|>", "<|eot_id|>"])
    added = [(bos, backend.token_to_id(bos))]
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=added)
    tokens = {"bos_token": bos, "eos_token": "<|eot_id|>", "pad_token": "<|eot_id|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)
    config = LlamaConfig(**_SMALL | {"rope_parameters": LLAMA3_ROPE} | changes)
    return _write(folder, config, tokenizer, LLAMA_TEMPLATE, device, dtype)


def write_qwen3(folder, device="cpu", dtype=torch.float32, **changes):
    config = Qwen3Config(**_SMALL | {"tie_word_embeddings": True} | changes)
    tokenizer = checkpoints.train_tokenizer(deciders.PAIRS)
    return _write(folder, config, tokenizer, QWEN_TEMPLATE, device, dtype)


def _write(folder, config, tokenizer, template, device, dtype):
    torch.manual_seed(3)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    checkpoints.randomise(model)
    for name, parameter in model.named_parameters():
        parameter.data += name.endswith("norm.weight")  # These norms store their weight whole.
    model.save_pretrained(folder)
    return folder
