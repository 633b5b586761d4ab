"""Servers that come back at the same address, and connections that die."""

import contextlib
import dataclasses
import socket
import threading

import pytest

from s1_server import LocalServer, local

_PING = b"\0\0\x08\x06\0\0\0\0\0"  # This is the header of an HTTP/2 PING that is not a reply.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving_on(port, settings, **keywords):
    """Gives the address of a text server in this process."""
    serving = local.serving

    def on_port(backend, access, host, _, *others, **named):
        return serving(backend, access, host, port, *others, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "serving", on_port)
        with LocalServer(dataclasses.replace(settings, modality="text"), **keywords) as server:
            yield server.address


class Link:
    """Relays the connections to its own `address` to a server, until it is told to fail."""

    def __init__(self, server_address):
        host, _, port = server_address.rpartition(":")
        self._listener = socket.create_server((host, 0))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self.num_client_pings = 0
        self._sockets, self._is_silent = [self._listener], False
        threading.Thread(target=self._accept, args=((host, int(port)),), daemon=True).start()

    def go_silent(self):
        """Drops all bytes from now on, and closes nothing, as a pulled cable does."""
        self._is_silent = True

    def close(self):
        for own in self._sockets:
            with contextlib.suppress(OSError), own:
                own.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _accept(self, target):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(target)
                self._sockets += client, server
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target, is_from_client):
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 16):
                self.num_client_pings += is_from_client and chunk.count(_PING)
                if not self._is_silent:
                    target.sendall(chunk)
            if not self._is_silent:
                target.shutdown(socket.SHUT_WR)
