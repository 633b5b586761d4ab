"""SmolVLM: a plain multiple-choice prompt, since it makes nothing of Cua-S1's.

Tokens merge across both ends of a text, so its state runs from the colon before it through the word
after it. Tokenizing the parts apart then gives the ids of the whole prompt.
"""

from s1_engine.core.files import read_json
from s1_engine.core.messages import Question, Request
from s1_engine.core.settings import Modality
from s1_engine.formats.base import Folders
from s1_engine.formats.lettered import LETTERS, LetteredFormat, lettered
from s1_engine.inputs.parts import Control, ImageSlot, Parts, Prompt

_START, _AROUND_IMAGE = Control("<|im_start|>"), Control("<fake_token_around_image>")
_IMAGE_OPENING = _AROUND_IMAGE, Control("<global-img>")
_IMAGE = ImageSlot("<image>"), _AROUND_IMAGE


class SmolVlm(LetteredFormat):
    alias = "smolvlm"
    max_images = 4
    labels = tuple(f" {letter}" for letter in LETTERS)

    @classmethod
    def recognises(cls, folders: Folders) -> bool:
        config = folders.model / "config.json"
        return config.exists() and read_json(config).get("model_type") == "idefics3"

    def preamble(self, modality: Modality) -> Parts:
        if modality == "image":
            return (_START, "User:", *_IMAGE_OPENING)
        return (_START, "User")

    def prompts(self, request: Request) -> list[Prompt]:
        images = _IMAGE + (_IMAGE_OPENING + _IMAGE) * (len(request.images) - 1)
        if not request.own_text:
            return [Prompt(images, (_question("Question", q),)) for q in request.questions]
        text = f"{request.text}\nQuestion"
        state = (*images, text) if request.images else (f":{text}",)
        return [Prompt(state, (_question("", q),), text_start=1) for q in request.questions]


def _question(opening: str, question: Question) -> Parts:
    choices = "".join(f"{letter}. {o.label}\n" for letter, o in lettered(question))
    body = f"{opening}: {question.goal}\nChoices:\n{choices}Answer with the letter."
    return (body, Control("<end_of_utterance>"), "\nAssistant: Answer:")
