"""Builds a request from the flags that the client commands share, or from JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from google.protobuf import json_format

from s1.enums import by_short_name, number_of
from s1.v1.decision_pb2 import Option, PageScorer, PredictRequest, Question
from s1_engine.core import strict_json
from s1_engine.core.errors import InvalidRequest
from s1_engine.core.messages import QUESTION_TYPES
from s1_server import json_questions
from s1_server.cli.files import read_text
from s1_server.cli.flags import INT32, flag_name
from s1_server.cli.terminal import CommandError, UsageError

_TEXT_FLAGS = ("text", "text_file", "state_file")
_QUESTION_FLAGS = ("option", "questions")


@Parameter(name="*", group="Request")
@dataclass(frozen=True, kw_only=True)
class CommonFlags:
    """These hold for every request that a command sends."""

    app: str = ""
    """The application on the screen."""
    task_family: str = ""
    """The kind of task."""
    page_budget: Annotated[int | None, INT32] = None
    """Use sparse attention, which is approximate, over this many pages of 64 tokens."""
    page_scorer: Annotated[str | None, Parameter(choices=by_short_name(PageScorer))] = None
    """How sparse attention chooses pages. By default, mean_key."""
    dense_questions: Annotated[bool | None, Parameter(negative_bool="no-")] = None
    """Hold only the state to the page budget. It is on by default, and far more accurate."""
    skip_cache: bool = False
    """Neither read nor write the server's cache of screens."""
    timeout: float | None = None
    """The call's deadline in seconds."""

    def common_fields(self) -> dict[str, Any]:
        """Returns the request's fields other than its state and questions."""
        names = ("app", "task_family", "skip_cache", "page_budget", "dense_questions")
        scorer = number_of(PageScorer, self.page_scorer or 0)
        return {name: getattr(self, name) for name in names} | {"page_scorer": scorer}


@Parameter(name="*", group="Request")
@dataclass(frozen=True, kw_only=True)
class RequestFlags(CommonFlags):
    image: list[Path] | None = None
    """An image of the state, such as a screenshot. It may be repeated."""
    text: str | None = None
    """The state's text, such as a ticket or an accessibility tree."""
    text_file: Path | None = None
    """The state's text, in a file."""
    state_file: Path | None = None
    """A structured state, in a JSON file."""
    goal: str | None = None
    """The question, or what the chosen --option should achieve."""
    type: Annotated[str | None, Parameter(choices=QUESTION_TYPES)] = None
    """The question's type. A noul is yes or no, and needs no --option. By default, choice."""
    option: list[str] | None = None
    """An option, or a score's level from the lowest up. Repeat it for each."""
    questions: Path | None = None
    """A JSON file: a list of the protocol's questions, or the HTTP API's object of them."""

    def given(self, *names: str) -> list[str]:
        """Returns the flags, among the named ones, that were on the command line."""
        return [flag_name(name) for name in names if getattr(self, name) is not None]

    def check_beside_file(self) -> None:
        if given := self.given("image", *_TEXT_FLAGS, *_QUESTION_FLAGS, "goal", "type"):
            raise UsageError(f"argument {given[0]}: not allowed with argument --requests")

    def build(self) -> PredictRequest:
        for names in (_TEXT_FLAGS, _QUESTION_FLAGS):
            if len(given := self.given(*names)) > 1:
                raise UsageError(f"argument {given[1]}: not allowed with argument {given[0]}")
        self._require_one("image", *_TEXT_FLAGS)
        if self.type != "noul":
            self._require_one(*_QUESTION_FLAGS)
        if self.questions and (self.goal or self.type):
            flag = "--goal" if self.goal else "--type"
            raise CommandError(f"{flag} goes with --option; each question of a file has its own")
        request = PredictRequest(text=self.text, **self.common_fields())
        if self.questions:
            request.questions.extend(read_questions(self.questions))
        else:
            options = [Option(id=label) for label in self.option or ()]
            request.questions.add(id="question", goal=self.goal, options=options, type=self.type)
        add_images(request, self.image or [])
        if self.text_file:
            request.text = read_state_text(self.text_file)
        if self.state_file:
            request.state_json = strict_json.dumps(_read_json(self.state_file))
        return request

    def _require_one(self, *names: str) -> None:
        if not self.given(*names):
            raise UsageError(f"one of the arguments {' '.join(map(flag_name, names))} is required")


def add_images(request: PredictRequest, paths: Sequence[Path]) -> None:
    for path in paths:
        if len(paths) == 1 and not request.image:
            request.image = read_image(path)
        else:
            request.images.add(data=read_image(path))


def read_image(path: Path) -> bytes:
    if not (data := path.read_bytes()):
        raise CommandError(f"{path} is empty")
    return data


def read_state_text(path: Path) -> str:
    if not (text := read_text(path)):
        raise CommandError(f"{path} is empty")
    return text


def request_from_json(fields: dict[str, Any]) -> PredictRequest:
    """Raises a one-line `ValueError` for a bad field.

    The fields must come from `strict_json`, because protobuf crashes on a lone surrogate in a key.
    """
    questions = fields.get("questions", [])
    if isinstance(questions, dict) and set(map(type, questions.values())) == {dict}:
        for name, asked in questions.items():
            if unknown := asked.keys() - json_questions.KEYS:
                raise ValueError(f"the question {name!r} has the unknown key {min(unknown)!r}")
        request = request_from_json(fields | {"questions": []})
        try:
            request.questions.extend(
                each.message() for each in json_questions.parse_questions(questions)
            )
        except InvalidRequest as error:
            raise ValueError(str(error)) from None
        return request
    # Protobuf would accept a string in place of an object, and read its letters as field names.
    _check_objects(questions, "questions")
    _check_objects(fields.get("images", []), "images", "data")
    for index, question in enumerate(questions):
        _check_objects(question.get("options") or [], f"questions[{index}].options")
    for name in ("capture", "rgb_size", "tags"):
        if not isinstance(fields.get(name, {}), dict):
            raise ValueError(f"{name} must be a JSON object")
    try:
        return json_format.ParseDict(fields, PredictRequest())
    except (json_format.ParseError, OverflowError) as error:
        raise ValueError(" ".join(str(error).split())) from None


def _check_objects(value: object, name: str, key: str = "id") -> None:
    if not (isinstance(value, list) and all(isinstance(entry, dict) for entry in value)):
        raise ValueError(f'{name} must be a JSON list of objects, such as [{{"{key}": "a"}}]')


def _read_json(path: Path) -> Any:
    if not (text := read_text(path)).strip():
        raise CommandError(f"{path} is empty")
    try:
        return strict_json.loads(text)
    except ValueError as error:
        hint = "; remove the ``` lines around it" if text.lstrip().startswith("```") else ""
        raise CommandError(f"{path} is not JSON: {error}{hint}") from None


def read_questions(path: Path) -> list[Question]:
    try:
        return list(request_from_json({"questions": _read_json(path)}).questions)
    except ValueError as error:
        raise CommandError(f"{path}: {error}") from None
