"""Stands in for CUDA capture on a CPU, so that the real cache and gate can be tested there."""

from s1_engine.runner import model_runner


class Tape:
    def __init__(self, capturer, launch):
        self._capturer, self._launch = capturer, launch

    def replay(self):
        assert self in self._capturer.live
        self._capturer.is_replaying = True
        try:
            self._launch()
        finally:
            self._capturer.is_replaying = False


class TapedCapturer:
    """Like a CUDA pool, its memory grows with each graph and shrinks only when all are gone."""

    def __init__(self, bytes_per_graph=1024):
        self.live = set()
        self.is_replaying = False
        self.error = None
        self.bytes_per_graph = bytes_per_graph
        self._bytes = 0

    def install(self, monkeypatch):
        monkeypatch.setattr(model_runner, "capturer_for", lambda device: self)
        return self

    def capture(self, launch):
        if self.error:
            raise self.error
        tape = Tape(self, launch)
        self.live.add(tape)
        self._bytes = max(self._bytes, len(self.live) * self.bytes_per_graph)
        return tape

    def release(self, graph):
        self.live.remove(graph)
        if not self.live:
            self._bytes = 0

    def pool_bytes(self):
        return self._bytes
