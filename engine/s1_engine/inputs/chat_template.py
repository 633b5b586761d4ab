"""Finds what a checkpoint's chat template puts around one user turn.

The template is rendered once, around a placeholder. So it never sees a user's text.
"""

import re
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerFast

from s1_engine.core.errors import LoadError
from s1_engine.core.files import blaming, one_line
from s1_engine.inputs.parts import TemplateText
from s1_engine.inputs.tokenizer import PlainTokenizer

TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json")  # Either may hold a template.
_PLACEHOLDER = "@@CONTENT@@"
# A prompt with today's date would change answers overnight. Llama 3's templates default to this.
_DATE = datetime(2024, 7, 26)
_CLOCK = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")


class ChatTurn(NamedTuple):
    opening: TemplateText
    closing: TemplateText  # It ends the user's turn, and begins the assistant's with thinking off.
    # Transformers gives the two these ids, with any tokens that only tokenizer_config.json lists.
    stock_ids: tuple[int, ...]

    def check(self, tokenizer: PlainTokenizer) -> None:
        if tokenizer.ids(self.opening, self.closing) != self.stock_ids:
            advice = "load and save the tokenizer with Transformers once"
            raise LoadError(f"tokenizer.json lacks control tokens of the chat template; {advice}")
        for text, id in tokenizer.control_ids.items():
            if id in tokenizer.ids(text):
                raise LoadError(f"the tokenizer would read {text} in a text as that token")


def read_chat_turn(folder: Path) -> ChatTurn:
    with blaming(folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        try:
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        except UnicodeDecodeError as error:
            raise LoadError(f"{folder}: save {' and '.join(TEMPLATE_FILES)} as UTF-8") from error
    if not tokenizer.chat_template:
        raise LoadError(f"{folder} has no chat template; the chat layout needs an instruct model")
    try:  # Transformers renders it in Jinja's sandbox.
        template = tokenizer.get_chat_template().removeprefix("\N{BYTE ORDER MARK}")
        rendered = tokenizer.apply_chat_template(
            [{"role": "user", "content": _PLACEHOLDER}],
            chat_template=_CLOCK.sub(lambda call: repr(_DATE.strftime(call[2])), template),
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            strftime_now=None,  # So a template that reads the clock in another way fails.
        )
    except Exception as error:
        raise LoadError(f"{folder}: its chat template fails: {one_line(error)}") from error
    if rendered.count(_PLACEHOLDER) != 1:
        raise LoadError(f"{folder}: its chat template does not show a user's text once, unchanged")
    opening, closing = rendered.split(_PLACEHOLDER)
    if closing.endswith(("<think>", "<think>\n")):  # Such a template has no switch for thinking.
        closing += "</think>\n\n"
    before, after = tokenizer([opening, closing], add_special_tokens=False).input_ids
    return ChatTurn(TemplateText(opening), TemplateText(closing), (*before, *after))
