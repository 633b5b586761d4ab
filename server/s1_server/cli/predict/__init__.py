"""`s1 predict` sends one request, or a file of them."""

from json import dumps
from pathlib import Path

from s1_engine.core.messages import Request
from s1_server.cli.connection import ConnectionFlags
from s1_server.cli.flags import PositiveInt
from s1_server.cli.predict.batch import send_file
from s1_server.cli.request import QUESTION_FLAGS, TEXT_FLAGS, RequestFlags
from s1_server.cli.terminal import UsageError, as_dict, print_answers


def run(
    *,
    flags: RequestFlags = RequestFlags(),
    connection: ConnectionFlags = ConnectionFlags(),
    json: bool = False,
    requests: Path | None = None,
    concurrency: PositiveInt | None = None,
) -> int:
    """Ask a running server about a state, or send it a file of requests.

    Args:
        json: Print the whole response as JSON.
        requests: A JSON Lines file of PredictRequests, in place of a state and questions.
        concurrency: How many of those requests are in flight at once. By default, 8.
    """
    if requests:
        if given := flags.given("image", *TEXT_FLAGS, *QUESTION_FLAGS, "goal", "type"):
            raise UsageError(f"argument {given[0]}: not allowed with argument --requests")
        with connection.connect() as client:  # Closing the client cancels the calls in flight.
            return send_file(client, requests, flags, concurrency or 8)
    if concurrency:
        raise UsageError("argument --concurrency: allowed only with argument --requests")
    request = flags.build()
    with connection.connect() as client:
        response = client.send(request, timeout=flags.timeout)
    if json:
        print(dumps(as_dict(response), indent=2))
    else:
        print_answers(Request.of(request).questions, response)
    return 0
