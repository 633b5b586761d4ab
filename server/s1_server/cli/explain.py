"""Ask a running server about a screen, and draw where the model looked."""

import argparse
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from s1.v1 import decision_pb2 as pb
from s1_client import Client, RecordStream
from s1_server.cli import asking, flags
from s1_server.cli.connecting import connect
from s1_server.cli.terminal import (
    CommandError,
    explain_gap,
    print_answers,
    printable,
    shortened,
)

_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    asking.add_flags(parser)
    parser.add_argument(
        "--output",
        type=Path,
        default="explanation.png",
        metavar="FILE",
        help="PNG, JPEG, SVG or PDF; numbered for several questions (default: %(default)s)",
    )
    flags.add_layer_flag(parser, "an attention layer to average over")


def run(parsed: argparse.Namespace) -> int:
    from s1_server.cli import explanations, pictures

    questions, fields = asking.read_request(parsed)
    paths = _paths(parsed, len(questions))
    with connect(parsed) as client:
        response, records = _ask(client, questions, fields, parsed.layer)
    print_answers(questions, response)
    screen = explanations.screen_of(fields["image"], fields["text"])
    for question, answer, path in zip(questions, response.answers, paths, strict=True):
        explanation = explanations.explain(question, answer, response, records)
        print(f"\n{printable(question.goal or question.id)}")
        shown = explanation.top_lines(screen) if isinstance(screen, str) else screen
        if isinstance(shown, list):
            for line in shown:
                print(f"  {line.share:6.2%}  line {line.number}: {shortened(line.text, 160)}")
        pictures.draw(explanation, shown, path)
        print(f"  Wrote {printable(str(path))}")
    print(f"\n{explanations.CAVEAT}")
    return 0


def _paths(parsed: argparse.Namespace, num_questions: int) -> list[Path]:
    output: Path = parsed.output
    if output.suffix.lower() not in _SUFFIXES:
        raise CommandError(f"--output {output} must end in one of {', '.join(_SUFFIXES)}")
    if not output.parent.is_dir():
        raise CommandError(f"--output {output}: there is no folder {output.parent}")
    numbered = [output.with_stem(f"{output.stem}-{n + 1}") for n in range(num_questions)]
    paths = [output] if num_questions == 1 else numbered
    for path in paths:
        if path.is_dir():
            raise CommandError(f"{path} is a folder; choose another --output")
        if parsed.image and path.exists() and path.samefile(parsed.image):
            raise CommandError(f"{path} is the screenshot itself; choose another --output")
    return paths


def _ask(
    client: Client, questions: list[pb.Question], fields: dict[str, Any], layers: list[int]
) -> tuple[pb.PredictResponse, list[pb.Record]]:
    """The records come by stream, since a long tree's would not fit in a response."""
    request_id = f"explain-{uuid.uuid4().hex}"
    own = {"request_id_prefix": request_id, "timeout": fields["timeout"]}
    with (
        client.stream_records(["attention_map", "decision"], layers=layers, **own) as maps,
        client.stream_records(["logit_lens", "decision"], **own) as lenses,
    ):
        response = client.predict(questions, request_id=request_id, **fields)
        if not (records := list(_before_decision(maps))):
            raise CommandError("the model has no attention layer")
        return response, [*records, *_before_decision(lenses)]


def _before_decision(stream: RecordStream) -> Iterator[pb.Record]:
    for record in stream:
        if record.kind == pb.RECORD_KIND_GAP:
            raise CommandError(f"{explain_gap(record.gap)}; try fewer questions or layers")
        if record.kind == pb.RECORD_KIND_DECISION:
            return
        yield record
    raise CommandError("the server stopped before it had sent every record")
