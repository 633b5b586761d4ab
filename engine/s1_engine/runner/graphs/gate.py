"""Captures a program in either mode, and holds the result against eager before it may serve."""

import functools
import itertools

import torch

from s1_engine.core.settings import GraphMode
from s1_engine.runner.graphs.cuda import Capturer
from s1_engine.runner.graphs.program import Launch, Program, launch_all


class GateFailure(Exception):
    """A replay differed from eager."""


class CapturedProgram:
    """Holds a program as graphs, with the stages that its mode leaves eager between them."""

    def __init__(self, capturer: Capturer) -> None:
        self._capturer = capturer
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._launches: list[Launch] = []

    def capture(self, program: Program, mode: GraphMode) -> None:
        """Captures with one dummy input, and checks with another. Overwrites the inputs."""
        # Running eagerly first also compiles and loads every kernel, which a capture cannot do.
        _wipe_results(program)
        program.run_dummy(full=True)
        expected = [output.clone() for output in program.outputs]
        expected_traces = program.layer_traces.clone()

        # A replay that skips work must not pass on what that run left between stages or after them.
        program.load_dummy(False)
        if len(program.stages) > 1:
            program.stages[0].launch()
        _wipe_results(program)
        self._capture_runs(program, mode)

        program.load_dummy(True)
        self.replay()
        if not all(map(torch.equal, program.outputs, expected)):
            differing = (program.layer_traces != expected_traces).any(1).nonzero()
            where = f"layer {int(differing[0])}" if len(differing) else "the output"
            raise GateFailure(f"its replay differs from eager, first in {where}")

    def replay(self) -> None:
        launch_all(self._launches)

    def release(self) -> None:
        self._launches.clear()
        while self._graphs:
            self._capturer.release(self._graphs.pop())

    def _capture_runs(self, program: Program, mode: GraphMode) -> None:
        runs = itertools.groupby(program.stages, lambda s: mode == "segmented" and s.is_attention)
        for stays_eager, stages in runs:
            run: Launch = functools.partial(launch_all, [stage.launch for stage in stages])
            if not stays_eager:
                self._graphs.append(self._capturer.capture(run))
                run = self._graphs[-1].replay
            self._launches.append(run)


def _wipe_results(program: Program) -> None:
    for result in (*program.outputs, program.layer_traces):
        result.zero_()
