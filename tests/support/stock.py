"""The oracle: stock Transformers and unmerged PEFT, uncached, one question at a time.

It uses no code of the engine, not even for the prompts.
"""

import contextlib
import functools
import io
import json
import string
from pathlib import Path

import torch
from peft import PeftModel
from PIL import Image
from transformers import (
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SYSTEM = (
    "You are a one-pass computer-use decision model. You are shown the current state of a screen "
    "and a fixed, closed list of candidate (element, action) options, each given a single letter. "
    "Choose exactly one option: the single best next action to take. Answer with ONLY that "
    "option's letter -- no words, no punctuation, no explanation."
)


def lettered(question):
    return zip(string.ascii_uppercase, question.options, strict=False)


def cua_prompt(question, image_tokens=0, text="", app="", task_family=""):
    prompt = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n"
    if image_tokens:
        prompt += f"<|vision_start|>{'<|image_pad|>' * image_tokens}<|vision_end|>"
    if question.goal:
        prompt += f"Goal: {question.goal}\n\n"
    prompt += f"App: {app or 'Cua Driver'}\n"
    prompt += f"Task family: {task_family or 'closed-candidate decision'}\n\n"
    prompt += f"Accessibility tree:\n{text}" if text else "The current screenshot is attached."
    prompt += "\n\nOptions:"
    for letter, option in lettered(question):
        label = json.dumps(option.label or option.id, ensure_ascii=False)[1:-1]
        prompt += (
            f'\n{letter}. {option.role or "Decision"} "{label}" -> {option.action or "select"}'
        )
        if option.action == "fill" and option.entity_id:
            prompt += f" (with entity '{option.entity_id}')"
    return prompt + "\n\nAnswer with a single letter.<|im_end|>\n<|im_start|>assistant\n<think>\n"


def smol_prompt(question, text="", num_images=0):
    state = "<image>" * num_images + f"{text}\n" if text else "<image>"
    choices = "\n".join(f"{letter}. {o.label or o.id}" for letter, o in lettered(question))
    return (
        f"<|im_start|>User:{state}Question: {question.goal}\nChoices:\n{choices}\n"
        "Answer with the letter.<end_of_utterance>\nAssistant: Answer:"
    )


@torch.no_grad()
def _last_logits(model, inputs, token_ids):
    return model(**inputs, use_cache=False).logits[0, -1, token_ids]


@torch.no_grad()
def _insides(model, run, token_ids):
    """Each block's output [layers, tokens, width], and its lens's probabilities [layers, ids]."""
    [decoder] = [m for m in model.modules() if hasattr(m, "embed_tokens") and hasattr(m, "layers")]
    outputs = []
    hooks = [
        layer.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
        for layer in decoder.layers
    ]
    run()
    for hook in hooks:
        hook.remove()
    hidden = torch.stack(outputs)
    logits = model.get_output_embeddings()(decoder.norm(hidden[:, -1]))
    return hidden, logits[:, token_ids].softmax(1)


@contextlib.contextmanager
def attending_with(implementation, model):
    model.set_attn_implementation(implementation)
    try:
        yield
    finally:
        model.set_attn_implementation("sdpa")


@torch.no_grad()
def _attention(model, run):
    """By attention layer, the last token's eager attention weights, averaged over heads."""
    weights = {}

    def keep(module, _, output):
        weights[module.layer_idx] = output[1][0, :, -1].mean(0).double().numpy()

    modules = [m for name, m in model.named_modules() if name.endswith("self_attn")]
    hooks = [m.register_forward_hook(keep) for m in modules if hasattr(m, "layer_idx")]
    with attending_with("eager", model):
        run()
    for hook in hooks:
        hook.remove()
    return weights


class StockCua:
    def __init__(self, settings, own_pixels=False):
        """With `own_pixels`, the image processor is left as the checkpoint has it."""
        self._settings = settings
        self.tokenizer = AutoTokenizer.from_pretrained(settings.model)
        self._letters = self.tokenizer.convert_tokens_to_ids(list(string.ascii_uppercase))
        size = {"shortest_edge": 65_536, "longest_edge": settings.max_pixels or 2_097_152}
        options = {} if own_pixels else {"size": size}
        self._images = AutoImageProcessor.from_pretrained(settings.model, **options)
        self.model = functools.cache(self._load)

    def _load(self, name):
        if not self._settings.adapter:
            return AutoModelForImageTextToText.from_pretrained(self._settings.model).eval()
        folder = Path(self._settings.adapter)
        folder = folder / name if (folder / name).exists() else folder
        mapping = json.loads((folder / "adapter_config.json").read_text())["auto_mapping"]
        is_decoder = mapping["base_model_class"].endswith("ForCausalLM")
        kind = AutoModelForCausalLM if is_decoder else AutoModelForImageTextToText
        return PeftModel.from_pretrained(kind.from_pretrained(self._settings.model), folder).eval()

    def letter_logits(self, ids):
        return _last_logits(self.model("text"), {"input_ids": torch.tensor([ids])}, self._letters)

    def logits(self, question, image=None, **fields):
        if image is None:
            ids = self.tokenizer.encode(cua_prompt(question, **fields))
            return self.letter_logits(ids)[: len(question.options)]
        inputs = dict(self._images(Image.open(io.BytesIO(image)), return_tensors="pt"))
        prompt = cua_prompt(question, len(inputs["pixel_values"]) // 4, **fields)
        ids = torch.tensor([self.tokenizer.encode(prompt)])
        is_image = ids == self.tokenizer.convert_tokens_to_ids("<|image_pad|>")
        inputs |= {"input_ids": ids, "mm_token_type_ids": is_image.int()}
        letters = self._letters[: len(question.options)]
        return _last_logits(self.model("multimodal"), inputs, letters)

    def insides(self, question, **screen):
        model = self.model("multimodal" if "image" in screen else "text")
        letters = self._letters[: len(question.options)]
        return _insides(model, lambda: self.logits(question, **screen), letters)

    def attention(self, question, **screen):
        model = self.model("multimodal" if "image" in screen else "text")
        return _attention(model, lambda: self.logits(question, **screen))


class StockSmol:
    def __init__(self):
        self.processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
        # In some releases, the class that it names drops tokenizer.json's rule for digits.
        self.processor.tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOLVLM)
        self._model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)

    def logits(self, question, image=None, text="", images=()):
        pictures = [Image.open(io.BytesIO(file)) for file in ([image] if image else images)]
        prompt = smol_prompt(question, text, len(pictures))
        inputs = self.processor(text=prompt, images=pictures or None, return_tensors="pt")
        return _last_logits(self._model, inputs, self._letters(question))

    def insides(self, question, **screen):
        letters = self._letters(question)
        return _insides(self._model, lambda: self.logits(question, **screen), letters)

    def attention(self, question, **screen):
        return _attention(self._model, lambda: self.logits(question, **screen))

    def _letters(self, question):
        encode = self.processor.tokenizer.encode
        return [encode(f" {letter}")[0] for letter, _ in lettered(question)]


def largest_gap(client, stock, questions, **screen):
    """How far the server's probabilities are from the oracle's, at the worst."""
    answers = client.predict(questions, **screen).answers
    gaps = []
    for question, answer in zip(questions, answers, strict=True):
        ours = torch.tensor([answer.probabilities[option.id] for option in question.options])
        gaps.append(ours - stock.logits(question, **screen).softmax(0))
    return torch.cat(gaps).abs().max().item()
