"""`s1 eval` measures a served model on labelled examples, and fits its temperatures."""

import dataclasses
import itertools
import time
from collections.abc import Iterable, Iterator
from json import dumps
from pathlib import Path

import webencodings

from s1.v1 import decision_pb2 as pb
from s1_engine.loading.calibration import write_calibration
from s1_server.cli import batch, terminal
from s1_server.cli.batch import jsonl
from s1_server.cli.batch.sender import Sender
from s1_server.cli.connection import ConnectionFlags
from s1_server.cli.eval import table, wording
from s1_server.cli.eval.asking import Asker, Source
from s1_server.cli.eval.labels import LabelReader
from s1_server.cli.eval.report import write_report
from s1_server.cli.eval.results import Evaluation, Results
from s1_server.cli.eval.worst import WorstMistakes
from s1_server.cli.files import check_output, folder_of, is_regular, read_lines
from s1_server.cli.flags import Fraction, PositiveInt
from s1_server.cli.request import CommonFlags, read_questions
from s1_server.cli.terminal import CommandError, UsageError, printable


def run(
    file: Path,
    /,
    *,
    questions: Path | None = None,
    encoding: str = "utf-8",
    precision: Fraction = 0.95,
    shuffle: bool = False,
    json: bool = False,
    report: Path | None = None,
    save_calibration: Path | None = None,
    concurrency: PositiveInt = 16,
    flags: CommonFlags = CommonFlags(),
    connection: ConnectionFlags = ConnectionFlags(),
) -> int:
    """Ask a running server about labelled examples, and say how far its answers can be trusted.

    Args:
        file: JSON Lines of requests with "labels", or a CSV or TSV of states and their labels.
        questions: A JSON file with the System One API's object of questions. A table needs it.
        encoding: That of a file without a byte-order mark, such as Excel's windows-1252.
        precision: Find the threshold on confidence above which this share of answers is right.
        shuffle: Ask each choice again with its options reordered, and count the changed answers.
        json: Print every figure as JSON.
        report: Write an HTML page with charts and the worst examples to this file.
        save_calibration: Write the fitted temperatures to this file, for `s1 serve --calibration`.
        concurrency: How many requests are in flight at once.
    """
    for flag, path in (("--report", report), ("--save-calibration", save_calibration)):
        if path:
            check_output(flag, path, file, questions)
    if report and save_calibration and report.resolve() == save_calibration.resolve():
        raise UsageError("--report and --save-calibration name the same file")
    if not webencodings.lookup(encoding):
        raise UsageError(f"argument --encoding: {encoding!r} is not known; try windows-1252")
    asked = read_questions(questions) if questions else []
    started, labels, worst = time.monotonic(), LabelReader(), WorstMistakes()
    total = batch.count_for_bar(_read(file, encoding, asked)[1]) if is_regular(file) else None
    noun, examples = _read(file, encoding, asked)
    with connection.connect() as client:
        sender = Sender(client, flags.timeout)
        asker = Asker(sender, folder_of(file), flags.common_fields(), asked, shuffle, labels)
        results = Results(sender.server_info)
        with batch.in_order(asker.ask, examples, concurrency, total) as asked_in_order:
            for source, result in asked_in_order:
                if (answered := results.add(source, result)) and report:
                    worst.add(answered)

    for line in wording.left_out(results.failed, results.unlabelled, noun):
        terminal.report(line)
    labels.check_scales()
    if not results.num_answered:
        raise CommandError(f"{file} has no labelled example that could be answered")
    evaluation = results.evaluation(precision)
    print(dumps(dataclasses.asdict(evaluation), indent=2) if json else _as_text(evaluation))
    counts = f"{results.num_answered} answered and {len(results.failed)} failed"
    terminal.report(f"{counts} in {time.monotonic() - started:.1f} s")
    if report:
        write_report(report, file, noun, evaluation, results.outcomes, worst)
    if save_calibration:
        _save_calibration(save_calibration, evaluation, sender.server_info)
    return 1 if results.failed else 0


def _read(file: Path, encoding: str, questions: list[pb.Question]) -> tuple[str, Iterator[Source]]:
    """Returns what the file's examples are numbered by, and the examples. It may be a pipe."""
    lines, ahead = itertools.tee(read_lines(file, encoding))
    if not (first := next(filter(None, map(str.strip, ahead)), "")):
        raise CommandError(f"{file} is empty")
    if first.startswith("{") or file.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return "line", jsonl.numbered(lines)
    if not questions:
        raise UsageError("a table needs --questions, to say what its labels answer")
    return "row", table.rows(lines, [question.id for question in questions], file)


def _as_text(evaluation: Evaluation) -> str:
    def indented(facts: Iterable[wording.Fact]) -> list[str]:
        return [f"  {name:20}{text}" for name, text in facts]

    lines = [wording.heading(evaluation)]
    for name, own in evaluation.questions.items():
        lines += "", f"{name} ({own.type}, {own.rows} examples)"
        lines += indented(wording.question_facts(own, evaluation.precision))
        lines += [f"  Warning: {wording.warning(own)}"] if own.position_bias else []
    for type, fit in evaluation.calibration.items():
        lines += "", f"Calibration of {type} questions", *indented(wording.fit_facts(fit))
    return "\n".join(map(printable, lines))


def _save_calibration(path: Path, evaluation: Evaluation, server: pb.GetServerInfoResponse) -> None:
    """A calibrated server's temperatures stay, for the types that have no new one."""
    calibration = pb.Calibration(base_fingerprint=server.fingerprint)
    calibration.MergeFrom(server.calibration)
    for type, fit in evaluation.calibration.items():
        if fit and fit.helps:
            calibration.temperatures[type] = fit.temperature
    if not calibration.temperatures:
        raise CommandError(f"no temperature was found that helps, so {path} was not written")
    write_calibration(path, calibration)
    terminal.report(f"Wrote {path}. Serve with it, and evaluate again: it moves the thresholds.")
