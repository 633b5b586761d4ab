"""Check a model against Transformers + PEFT, and graphs against eager. Exits 1 if one differs."""

import argparse
import gc
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from s1.v1 import decision_pb2 as pb
from s1_client import Client
from s1_engine.core.settings import Modality, Settings
from s1_engine.formats import answers as readout
from s1_server import cases
from s1_server.cli import flags
from s1_server.cli.terminal import print_table, printable
from s1_server.local import LocalServer
from s1_server.translation import to_request

_FP32_TOLERANCE = 1e-4
_BF16_ERROR_RATIO = 1.25
_CPU_REPEAT_TOLERANCE = 1e-5
_SCREENS: dict[Modality, tuple[str, ...]] = {
    "image": ("320x240-2-repeated", "640x480-8-distinct", "1280x800-1"),
    "text": ("text-139", "text-712"),
}

Requests = dict[Modality, list[pb.PredictRequest]]
Logits = dict[Modality, list[list[float]]]  # For each question of each request, by option.


class Check(NamedTuple):
    promise: str
    measured: str
    limit: str
    holds: bool


class Served(NamedTuple):
    together: Logits
    alone: Logits  # Each question in a request of its own, computed from nothing.
    cached: Logits  # The same, about a screen from the state cache.
    info: pb.GetServerInfoResponse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    flags.add_graph_flags(parser, with_mode=False)


def run(parsed: argparse.Namespace) -> int:
    from s1_engine.loading.device import pick_device
    from s1_engine.loading.memory import refusing_failures
    from s1_engine.loading.stock import quietly

    settings = flags.settings_from(parsed)
    device, dtype = pick_device(settings)
    is_fp32, on_gpu = dtype.itemsize == 4, device.type == "cuda"
    requests = _requests(settings)
    # The references go first: a server on a GPU changes the process's BLAS settings.
    with refusing_failures(), quietly():
        exact, *rounded = _references(settings, requests)
    served = {
        mode: _serve(mode_settings, requests)
        for mode, mode_settings in flags.in_each_mode(settings, on_gpu).items()
    }
    eager = served.pop("eager")

    checks = []
    for modality, ours in eager.together.items():
        if is_fp32:
            promise = f"{modality}: probabilities equal the reference's"
            checks.append(_close(promise, ours, exact[modality], _FP32_TOLERANCE))
        else:
            checks.append(_as_accurate(modality, ours, rounded[0][modality], exact[modality]))
    for promise, others in (
        ("a question alone equals it among others", eager.together),
        ("a screen from the cache equals it computed anew", eager.cached),
    ):
        if on_gpu:
            checks.append(_identical(promise, _flat(eager.alone), _flat(others)))
        elif is_fp32:
            checks.append(_close(promise, _flat(eager.alone), _flat(others), _CPU_REPEAT_TOLERANCE))
    hits = eager.info.cache.hits
    checks.append(Check("the cache is used", f"{hits} hits", "at least 1", hits > 0))
    for mode, graphed in served.items():
        checks += _graph_checks(mode, graphed, eager)

    info = eager.info
    models = printable(" and ".join(sorted(info.models.values())))
    print(f"\n{models}, {info.dtype}, {info.device_name}")
    print_table(
        ("promise", "measured", "limit", "result"),
        ((*check[:3], "holds" if check.holds else "FAILS") for check in checks),
    )
    if not on_gpu:
        print("Graphs were not checked: they need a GPU.")
    return 0 if all(check.holds for check in checks) else 1


def _requests(settings: Settings) -> Requests:
    """Each screen, with eight questions that differ in length and in number of options."""
    bundled = cases.load()
    questions = bundled["640x480-8-distinct"].questions
    return {
        modality: [
            pb.PredictRequest(image=case.image, text=case.text, questions=questions)
            for case in map(bundled.__getitem__, _SCREENS[modality])
        ]
        for modality in settings.modalities
    }


def _references(settings: Settings, requests: Requests) -> Iterator[Logits]:
    """In fp32, and then in the served dtype if that is another. One model is loaded at a time."""
    import torch

    from s1_engine.loading.checkpoint import open_checkpoint
    from s1_engine.loading.device import pick_device
    from s1_engine.reference import Reference

    checkpoint = open_checkpoint(settings)
    device, served_dtype = pick_device(settings)
    for dtype in dict.fromkeys([torch.float32, served_dtype]):
        logits: Logits = {}
        for modality, asked in requests.items():
            reference = Reference(checkpoint, modality, device, dtype)
            logits[modality] = [
                row for request in asked for row in reference.one_at_a_time(to_request(request))
            ]
            del reference
            gc.collect()
            torch.cuda.empty_cache()
        yield logits


def _serve(settings: Settings, requests: Requests) -> Served:
    together: Logits = defaultdict(list)
    alone: Logits = defaultdict(list)
    cached: Logits = defaultdict(list)
    with LocalServer(settings) as server, Client(server.address) as client:

        def ask(
            screen: pb.PredictRequest, questions: list[pb.Question], skip_cache: bool = False
        ) -> list[list[float]]:
            response = client.predict(
                questions, image=screen.image, text=screen.text, skip_cache=skip_cache
            )
            pairs = zip(questions, response.answers, strict=True)
            return [[answer.logits[o.id] for o in question.options] for question, answer in pairs]

        for modality, asked in requests.items():
            for request in asked:
                together[modality] += ask(request, list(request.questions))
                for question in request.questions:
                    alone[modality] += ask(request, [question], skip_cache=True)
                    cached[modality] += ask(request, [question])
        return Served(together, alone, cached, client.server_info())


def _flat(logits: Logits) -> list[list[float]]:
    return [row for rows in logits.values() for row in rows]


def _differences(ours: list[list[float]], theirs: list[list[float]]) -> list[float]:
    rows = zip(ours, theirs, strict=True)
    return [abs(a - b) for row in rows for a, b in zip(*row, strict=True)]


def _close(promise: str, ours: list[list[float]], theirs: list[list[float]], limit: float) -> Check:
    gaps = _differences(*([readout.softmax(row) for row in rows] for rows in (ours, theirs)))
    return Check(promise, f"{max(gaps):.1e} apart", f"{limit:.0e}", all(g <= limit for g in gaps))


def _identical(promise: str, ours: list[list[float]], theirs: list[list[float]]) -> Check:
    gaps = _differences(ours, theirs)
    return Check(
        promise, f"{sum(map(bool, gaps))} of {len(gaps)} logits differ", "0", not any(gaps)
    )


def _as_accurate(
    modality: str, ours: list[list[float]], theirs: list[list[float]], exact: list[list[float]]
) -> Check:
    our_error, their_error = (
        math.hypot(*gaps) / math.sqrt(len(gaps))
        for gaps in (_differences(ours, exact), _differences(theirs, exact))
    )
    return Check(
        f"{modality}: rms logit error against fp32",
        f"{our_error:.4f}; the reference's is {their_error:.4f}",
        f"{_BF16_ERROR_RATIO} times",
        our_error <= _BF16_ERROR_RATIO * their_error,
    )


def _graph_checks(mode: str, graphed: Served, eager: Served) -> list[Check]:
    graphs = graphed.info.graphs
    ours, theirs = (_flat(s.together) + _flat(s.alone) + _flat(s.cached) for s in (graphed, eager))
    return [
        _identical(f"{mode} graphs equal eager", ours, theirs),
        Check(
            f"{mode} graphs pass the gate and are used",
            f"{graphs.gate_failures} failures, {graphs.replays} replays",
            "0, at least 1",
            graphs.gate_failures == 0 and graphs.replays > 0,
        ),
    ]
