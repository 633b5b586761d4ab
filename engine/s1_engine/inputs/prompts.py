"""Each model's prompt, in three pieces: preamble, state and question.

Every cut falls where the tokenizer starts a new word whatever the user's text, so tokenizing the
pieces apart gives the ids of the whole prompt.
"""

import json
from typing import Protocol

from s1_engine.core.messages import Option, Question, Request
from s1_engine.core.settings import Modality
from s1_engine.inputs.tokenizer import Control, Parts

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_START = Control("<|im_start|>")
_END = Control("<|im_end|>")
_to_json = json.JSONEncoder(ensure_ascii=False).encode


class PromptFormat(Protocol):
    letters: list[str]  # As the model would write them next.
    image_token: Control  # Stands in each row of the image.
    image_end: Control  # Closes an image's state.
    after_text: str  # Closes a text's state.

    def preamble(self, modality: Modality) -> Parts: ...
    def text_state(self, request: Request, question: Question) -> str: ...
    def question(self, request: Request, question: Question) -> Parts: ...


class CuaPrompt:
    """The exact bytes that Cua-S1's adapters were trained on."""

    _SYSTEM = (
        "You are a one-pass computer-use decision model. You are shown the current state of a "
        "screen and a fixed, closed list of candidate (element, action) options, each given a "
        "single letter. Choose exactly one option: the single best next action to take. Answer "
        "with ONLY that option's letter -- no words, no punctuation, no explanation."
    )

    def __init__(self) -> None:
        self.letters = list(LETTERS)
        self.image_token = Control("<|image_pad|>")
        self.image_end = Control("<|vision_end|>")
        self.after_text = "\n\n"

    def preamble(self, modality: Modality) -> Parts:
        opening = (_START, f"system\n{self._SYSTEM}", _END, "\n", _START, "user\n")
        return (*opening, Control("<|vision_start|>")) if modality == "image" else opening

    def text_state(self, request: Request, question: Question) -> str:
        task = self._task(request, question)
        return f"{task}Accessibility tree:\n{request.text}{self.after_text}"

    def question(self, request: Request, question: Question) -> Parts:
        lines = "\n".join(map(self._option_line, LETTERS, question.options))
        body = f"Options:\n{lines}\n\nAnswer with a single letter."
        if request.image:
            body = f"{self._task(request, question)}The current screenshot is attached.\n\n{body}"
        return (body, _END, "\n", _START, "assistant\n", Control("<think>"), "\n")

    @staticmethod
    def _task(request: Request, question: Question) -> str:
        goal = f"Goal: {question.goal}\n\n" if question.goal else ""
        app = request.app or "Cua Driver"
        task_family = request.task_family or "closed-candidate decision"
        return f"{goal}App: {app}\nTask family: {task_family}\n\n"

    @staticmethod
    def _option_line(letter: str, option: Option) -> str:
        label = _to_json(option.label or option.id)
        line = f"{letter}. {option.role or 'Decision'} {label} -> {option.action or 'select'}"
        if option.action == "fill" and option.entity_id:
            line += f" (with entity '{option.entity_id}')"
        return line


class SmolPrompt:
    """A plain multiple-choice prompt. SmolVLM makes nothing of Cua-S1's.

    Tokens merge across both ends of a tree, so the text state runs from the colon before it through
    the word after it.
    """

    def __init__(self) -> None:
        self.letters = [f" {letter}" for letter in LETTERS]
        self.image_token = Control("<image>")
        self.image_end = Control("<fake_token_around_image>")
        self.after_text = "\nQuestion"

    def preamble(self, modality: Modality) -> Parts:
        if modality == "image":
            return (_START, "User:", self.image_end, Control("<global-img>"))
        return (_START, "User")

    def text_state(self, request: Request, question: Question) -> str:
        return f":{request.text}{self.after_text}"

    def question(self, request: Request, question: Question) -> Parts:
        choices = "".join(
            f"{letter}. {option.label or option.id}\n"
            for letter, option in zip(LETTERS, question.options, strict=False)
        )
        opening = "Question" if request.image else ""
        body = f"{opening}: {question.goal}\nChoices:\n{choices}Answer with the letter."
        return (body, Control("<end_of_utterance>"), "\nAssistant: Answer:")
