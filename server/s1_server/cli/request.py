"""Builds a request from the flags that `s1 predict` and `s1 explain` share, or from JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from google.protobuf import json_format

from s1.enums import by_short_name, number_of
from s1.v1.decision_pb2 import Option, PageScorer, PredictRequest, Question
from s1_server import strict_json
from s1_server.cli.files import read_text
from s1_server.cli.flags import INT32, flag_name
from s1_server.cli.terminal import CommandError, UsageError

SCREEN_FLAGS = ("image", "text", "text_file")
QUESTION_FLAGS = ("option", "questions")


@Parameter(name="*", group="Request")
@dataclass(frozen=True, kw_only=True)
class RequestFlags:
    image: Path | None = None
    """The screen, as a screenshot."""
    text: str | None = None
    """The screen, as an accessibility tree."""
    text_file: Path | None = None
    """The screen, as an accessibility tree in a file."""
    goal: str | None = None
    """What the chosen --option should achieve."""
    option: list[str] | None = None
    """An option's label. Repeat it for each option."""
    questions: Path | None = None
    """A JSON file: [{"id": ..., "goal": ..., "options": [{"id": ..., "label": ...}]}]"""
    app: str = ""
    """The application on the screen."""
    task_family: str = ""
    """The kind of task."""
    page_budget: Annotated[int | None, INT32] = None
    """Use sparse attention, which is approximate, over this many pages of 64 tokens."""
    page_scorer: Annotated[str | None, Parameter(choices=by_short_name(PageScorer))] = None
    """How sparse attention chooses pages. By default, mean_key."""
    dense_questions: bool = False
    """Apply the page budget to the screen only, which is far more accurate and nearly as fast."""
    skip_cache: bool = False
    """Neither read nor write the server's cache of screens."""
    timeout: float | None = None
    """The call's deadline in seconds."""

    def given(self, *names: str) -> list[str]:
        """Returns the flags, among the named ones, that were on the command line."""
        return [flag_name(name) for name in names if getattr(self, name) is not None]

    def common_fields(self) -> dict[str, Any]:
        """Returns the request's fields other than its screen and questions."""
        names = ("app", "task_family", "skip_cache", "page_budget", "dense_questions")
        scorer = number_of(PageScorer, self.page_scorer or 0)
        return {name: getattr(self, name) for name in names} | {"page_scorer": scorer}

    def build(self) -> PredictRequest:
        for names in (SCREEN_FLAGS, QUESTION_FLAGS):
            if not (given := self.given(*names)):
                choices = " ".join(map(flag_name, names))
                raise UsageError(f"one of the arguments {choices} is required")
            if len(given) > 1:
                raise UsageError(f"argument {given[1]}: not allowed with argument {given[0]}")
        if self.questions and self.goal:
            raise CommandError("--goal goes with --option; each question of a file has its own")
        request = PredictRequest(text=self.text, **self.common_fields())
        if self.questions:
            request.questions.extend(_read_questions(self.questions))
        else:
            options = [Option(id=label) for label in self.option or ()]
            request.questions.add(id="question", goal=self.goal, options=options)
        if path := self.image or self.text_file:
            load_screen(request, "image" if self.image else "text", path)
        return request


def load_screen(request: PredictRequest, field: str, path: Path) -> None:
    """Sets the request's "image" or "text" field to the file's content."""
    if not (screen := path.read_bytes() if field == "image" else read_text(path)):
        raise CommandError(f"{path} is empty")
    setattr(request, field, screen)


def request_from_json(fields: dict[str, Any]) -> PredictRequest:
    """Raises a one-line `ValueError` for a bad field.

    The fields must come from `strict_json`, because protobuf crashes on a lone surrogate in a key.
    """
    # Protobuf would accept a string in place of an object, and read its letters as field names.
    questions = fields.get("questions", [])
    _check_objects(questions, "questions")
    for index, question in enumerate(questions):
        _check_objects(question.get("options") or [], f"questions[{index}].options")
    for name in ("capture", "rgb_size"):
        if not isinstance(fields.get(name, {}), dict):
            raise ValueError(f"{name} must be a JSON object")
    try:
        return json_format.ParseDict(fields, PredictRequest())
    except (json_format.ParseError, OverflowError) as error:
        raise ValueError(" ".join(str(error).split())) from None


def _check_objects(value: object, name: str) -> None:
    if not (isinstance(value, list) and all(isinstance(entry, dict) for entry in value)):
        raise ValueError(f'{name} must be a JSON list of objects, such as [{{"id": "a"}}]')


def _read_questions(path: Path) -> list[Question]:
    if not (text := read_text(path)).strip():
        raise CommandError(f"{path} is empty")
    try:
        return list(request_from_json({"questions": strict_json.loads(text)}).questions)
    except ValueError as error:
        raise CommandError(f"{path}: {error}") from None
