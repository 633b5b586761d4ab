"""Sends a batch's requests, and outlasts a restart of the server or a full queue."""

import math
import sys
import threading
import time

import grpc
from tqdm import tqdm

from s1_client import Client, PredictRequest, PredictResponse
from s1_client.retries import named_delay
from s1_server.cli.connection import PROBE_SECONDS, RETRY_SECONDS
from s1_server.cli.terminal import describe_error, report

MAX_OUTAGE_SECONDS = 120


class ServerGone(Exception):
    """The server has been away for too long."""


class Sender:
    """Is shared by the batch's threads, so that they see one outage and announce it once."""

    def __init__(self, client: Client, timeout: float | None) -> None:
        self.server_info = client.server_info()  # Only a server that was there is waited for.
        self._client, self._timeout = client, timeout
        self._lock = threading.Lock()
        # These are times at which calls were sent, since a stopping server still answers old ones.
        self._last_accepted, self._away_since = time.monotonic(), -math.inf

    def send(self, request: PredictRequest) -> PredictResponse:
        """A request that is sent again after an outage has its whole timeout again."""
        is_repeat = False
        while True:
            sent_at = time.monotonic()
            try:
                response = self._client.send(request, timeout=self._timeout)
                self._note_accepted(sent_at)
                return response
            except grpc.RpcError as error:
                if not self._is_away(error):
                    self._note_accepted(sent_at)
                    # Only a deadline ends the wait for room in a full queue.
                    if self._timeout or named_delay(error) is None:
                        raise
                elif is_repeat:  # A first failure may be one lost connection, or our own Ctrl-C.
                    self._note_away(sent_at, describe_error(error))
            is_repeat = True
            time.sleep(RETRY_SECONDS)

    def _is_away(self, error: grpc.RpcError) -> bool:
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:  # A dead link looks the same.
            try:
                self._client.server_info(timeout=PROBE_SECONDS)
            except grpc.RpcError:
                return True
        return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)

    def _note_accepted(self, sent_at: float) -> None:
        with self._lock:
            self._last_accepted = max(self._last_accepted, sent_at)

    def _note_away(self, sent_at: float, cause: str) -> None:
        with self._lock:
            if self._away_since < self._last_accepted < sent_at:
                self._away_since = sent_at
                with tqdm.external_write_mode(sys.stderr):
                    report(f"Waiting up to {MAX_OUTAGE_SECONDS} s for the server ({cause})")
            elif self._last_accepted < self._away_since < sent_at - MAX_OUTAGE_SECONDS:
                raise ServerGone(f"the server has been away for {MAX_OUTAGE_SECONDS} s ({cause})")
