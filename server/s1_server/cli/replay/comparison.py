"""Compares new answers with recorded ones. The fields' names are those of `--json`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from s1.v1 import decision_pb2 as pb
from s1_server.cli.batch import Failure
from s1_server.cli.replay.recording import Recorded, RecordedAnswer


@dataclass(frozen=True)
class Choice:
    choice: str
    probability: float
    confidence: float

    @classmethod
    def of(cls, answer: RecordedAnswer | pb.Answer) -> "Choice":
        return cls(answer.choice, answer.probabilities[answer.choice], answer.confidence)


@dataclass(frozen=True)
class Change:
    request_id: str
    tags: dict[str, str]
    question_id: str
    move: float  # No option's probability has moved further than this.
    before: Choice
    after: Choice


@dataclass(kw_only=True)
class Comparison:
    tolerance: float
    requests: int = 0
    answers: int = 0
    changed_choices: int = 0
    largest_move: float = 0.0
    recorded_fingerprints: list[str] = field(default_factory=list)
    fingerprints: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    failed: list[dict[str, str]] = field(default_factory=list)

    def add(self, recorded: Recorded, result: pb.PredictResponse | Failure) -> None:
        if isinstance(result, Failure):
            self.failed.append({"request_id": recorded.request_id} | result._asdict())
            return
        self.requests += 1
        self.recorded_fingerprints = sorted({*self.recorded_fingerprints, recorded.fingerprint})
        self.fingerprints = sorted({*self.fingerprints, result.fingerprint})
        for change in _differences(recorded, result):
            is_other_choice = change.before.choice != change.after.choice
            self.answers += 1
            self.changed_choices += is_other_choice
            self.largest_move = max(self.largest_move, change.move)
            if is_other_choice or change.move > self.tolerance:
                self.changes.append(change)


def _differences(recorded: Recorded, response: pb.PredictResponse) -> Iterator[Change]:
    for old, new in zip(recorded.answers, response.answers, strict=True):
        now = new.probabilities
        move = max(abs(now[id] - was) for id, was in old.probabilities.items())
        choices = Choice.of(old), Choice.of(new)
        yield Change(recorded.request_id, recorded.tags, old.question_id, move, *choices)
