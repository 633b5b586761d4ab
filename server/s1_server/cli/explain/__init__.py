"""`s1 explain` sends a request, or a file of them, and draws its attention maps and logit lens."""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from s1.v1 import decision_pb2 as pb
from s1_client import Client, RecordStream
from s1_engine.core.messages import Request
from s1_server.cli import batch
from s1_server.cli.batch import jsonl
from s1_server.cli.connection import ConnectionFlags
from s1_server.cli.explain.explanation import CAVEAT, Explanation
from s1_server.cli.files import check_output, folder_of
from s1_server.cli.flags import INT32
from s1_server.cli.request import RequestFlags
from s1_server.cli.terminal import (
    CommandError,
    describe_gap,
    print_answers,
    printable,
    report,
    shortened,
)

_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")


def run(
    *,
    flags: RequestFlags = RequestFlags(),
    connection: ConnectionFlags = ConnectionFlags(),
    requests: Path | None = None,
    output: Path = Path("explanation.png"),
    layer: Annotated[tuple[int, ...], INT32, Parameter(show_default=False)] = (),
) -> int:
    """Ask a running server about a state, and draw where the model looked.

    Args:
        requests: A JSON Lines file of requests, in place of a state and questions.
        output: A PNG, JPEG, SVG or PDF file. Several questions or images get numbered files.
        layer: An attention layer to average over, from 0. It may be repeated. By default, all.
    """
    if output.suffix.lower() not in _SUFFIXES:
        raise CommandError(f"--output {output} must end in one of {', '.join(_SUFFIXES)}")
    num_failed = 0
    if not requests:
        request = flags.build()
        with connection.connect() as client:
            _explain(client, request, output, layer, flags.timeout)
    else:
        flags.check_beside_file()
        with connection.connect() as client:
            num_failed = _explain_file(client, requests, output, layer, flags)
    print(f"\n{CAVEAT}")
    return 1 if num_failed else 0


def _explain_file(
    client: Client, path: Path, output: Path, layers: tuple[int, ...], flags: RequestFlags
) -> int:
    """Returns how many lines failed. Each line's pictures have its number, unless it is alone."""
    if not (lines := list(jsonl.read(path))):
        raise CommandError(f"{path} is empty")
    client.server_info()  # A server that is away is one error, and not one for each line.
    num_failed = 0
    for line in lines:
        own = output.with_stem(f"{output.stem}-line{line.number}") if len(lines) > 1 else output
        try:
            request = jsonl.to_request(line.fields(), flags.common_fields(), folder_of(path))
            print(printable(f"{line.name.capitalize()} {request.request_id}".strip()))
            _explain(client, request, own, layers, flags.timeout)
        except batch.ITEM_ERRORS as error:
            num_failed += 1
            report(f"{line.name}: {batch.Failure.of(error).message}")
    return num_failed


def _explain(
    client: Client,
    request: pb.PredictRequest,
    output: Path,
    layers: tuple[int, ...],
    timeout: float | None,
) -> None:
    from s1_engine.inputs import images
    from s1_server.cli.explain import figure

    paths = iter(_output_paths(output, sent := Request.of(request)))
    response, records = _predict_with_records(client, request, layers, timeout)
    print_answers(sent.questions, response)
    pictures = list(map(images.accepted_pixels, sent.images))
    for question in sent.questions:
        print(f"\n{printable(question.goal or question.id)}")
        for index in range(len(pictures) or 1):
            explanation, path = Explanation(response, question, records, index), next(paths)
            lines = [] if pictures else explanation.top_lines(sent.text, sent.is_json)
            for line in lines:
                print(f"  {line.share:6.2%}  {line.name}: {shortened(line.text, 160)}")
            figure.draw(explanation, pictures[index] if pictures else lines, path)
            print(f"  Wrote {printable(str(path))}")


def _output_paths(output: Path, request: Request) -> list[Path]:
    """Lists a file for each question, or with several images for each question and image."""
    num_questions, num_images = len(request.questions), len(request.images)
    by_question = [f"-{n + 1}" for n in range(num_questions)] if num_questions != 1 else [""]
    by_image = [f"-image{n + 1}" for n in range(num_images)] if num_images > 1 else [""]
    paths = [output.with_stem(output.stem + a + b) for a in by_question for b in by_image]
    for path in paths:
        check_output("--output", path)
        if path.is_file() and path.read_bytes() in (image.data for image in request.images):
            raise CommandError(f"{path} is the screenshot itself; choose another --output")
    return paths


def _predict_with_records(
    client: Client, request: pb.PredictRequest, layers: tuple[int, ...], timeout: float | None
) -> tuple[pb.PredictResponse, list[pb.Record]]:
    """The records are streamed, because those of a long tree would not fit in a response."""
    request.request_id = f"explain-{uuid.uuid4().hex}"
    options: dict[str, Any] = {"request_id_prefix": request.request_id, "timeout": timeout}
    with (
        client.stream_records(["attention_map", "decision"], layers=layers, **options) as maps,
        client.stream_records(["logit_lens", "decision"], **options) as lenses,
    ):
        response = client.send(request, timeout=timeout)
        if not (records := list(_until_decision(maps))):
            raise CommandError("the model has no attention layer")
        return response, [*records, *_until_decision(lenses)]


def _until_decision(stream: RecordStream) -> Iterator[pb.Record]:
    for record in stream:
        if record.kind == pb.RECORD_KIND_GAP:
            raise CommandError(f"{describe_gap(record.gap)}; try fewer questions or layers")
        if record.kind == pb.RECORD_KIND_DECISION:
            return
        yield record
    raise CommandError("the server stopped before it had sent every record")
