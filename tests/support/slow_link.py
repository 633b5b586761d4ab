"""A slow network between a client and a server on this machine."""

import contextlib
import socket
import threading
import time

_CHUNK_BYTES = 32 << 10


def _relay(source, target, pause):
    with contextlib.suppress(OSError):
        while chunk := source.recv(_CHUNK_BYTES):
            target.sendall(chunk)
            time.sleep(pause)
    if pause:  # The client learns of the end only after all that did arrive.
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def slow_link(address):
    """Gives an address for one connection. The server's bytes wait in its own send buffer."""
    host, _, port = address.rpartition(":")
    with socket.create_server((host, 0)) as listener, socket.socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _CHUNK_BYTES)
        server.connect((host, int(port)))

        def serve():
            with listener.accept()[0] as client:
                threading.Thread(target=_relay, args=(server, client, 0.002), daemon=True).start()
                _relay(client, server, 0)
                ended.wait()

        ended = threading.Event()
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield f"{host}:{listener.getsockname()[1]}"
        finally:
            ended.set()
