"""Gathers the outcomes of a file's examples, and turns them into an evaluation."""

from collections import defaultdict
from dataclasses import dataclass

from s1.v1 import decision_pb2 as pb
from s1_server.cli.batch import Failure
from s1_server.cli.eval import metrics, temperature
from s1_server.cli.eval.asking import Answered, Outcome, Source
from s1_server.cli.terminal import CommandError


@dataclass(frozen=True)
class BadRow:
    row: int
    message: str


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """This is what `--json` prints."""

    models: list[str]
    fingerprint: str
    rows: int
    precision: float
    questions: dict[str, metrics.QuestionMetrics]
    calibration: dict[str, temperature.Fit | None]  # The key is a question's type.
    unlabelled: list[int]
    failed: list[BadRow]


class Results:
    def __init__(self, server: pb.GetServerInfoResponse) -> None:
        self._server = server
        self.num_answered = 0
        self.outcomes: dict[str, list[Outcome]] = defaultdict(list)
        self.unlabelled: list[int] = []
        self.failed: list[BadRow] = []
        self._types: dict[str, str] = {}
        self._models: set[str] = set()

    def add(self, source: Source, result: Answered | Failure | None) -> Answered | None:
        """Returns the result if it counts."""
        if not result:
            self.unlabelled.append(source.number)
            return None
        if isinstance(result, Failure):
            self.failed.append(BadRow(source.number, result.message))
            return None
        if result.response.fingerprint != self._server.fingerprint:
            raise CommandError(f"the server's model changed during the run, at {source.name}")
        for question in result.outcomes:
            if (type := self._types.get(question.id, question.type)) != question.type:
                cause = f"the question {question.id!r} is a {question.type}, and earlier a {type}"
                self.failed.append(BadRow(source.number, cause))
                return None
        for question, outcome in result.outcomes.items():
            self._types[question.id] = question.type
            self.outcomes[question.id].append(outcome)
        self._models.add(result.response.model)
        self.num_answered += 1
        return result

    def evaluation(self, precision: float) -> Evaluation:
        by_type: dict[str, list[Outcome]] = defaultdict(list)
        served = self._server.calibration.temperatures
        for name, outcomes in self.outcomes.items():
            by_type[self._types[name]] += outcomes
        return Evaluation(
            models=sorted(self._models),
            fingerprint=self._server.fingerprint,
            rows=self.num_answered,
            precision=precision,
            questions={
                name: metrics.measure(self._types[name], outcomes, precision)
                for name, outcomes in self.outcomes.items()
            },
            calibration={t: temperature.fit(own, served.get(t, 1)) for t, own in by_type.items()},
            unlabelled=self.unlabelled,
            failed=self.failed,
        )
