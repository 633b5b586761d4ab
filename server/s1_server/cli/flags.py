"""What several commands take: kinds of value, and the flags that fill `Settings`."""

import argparse
import contextlib
import dataclasses
import math
from typing import get_args

from s1_engine.core.settings import MODALITIES, DType, GraphMode, Settings

_GRAPH_BOUNDS = {
    "graph_max_shapes": "layouts to hold",
    "graph_max_memory_mib": "size of the pool that all graphs share",
    "graph_max_tokens": "tokens in the largest layout to capture",
    "graph_min_uses": "recent uses before a layout is captured while serving",
}
_LIMITS = {
    "max_message_bytes": "size of a request",
    "max_sent_pixels": "area of an image as sent",
    "max_text_bytes": "all text in a request",
    "max_expanded_text_bytes": "text, app and task_family in all prompts that do not share them",
    "max_prompt_tokens": "length of one question's prompt",
    "max_request_tokens": "rows to compute for one request",
    "max_questions": "questions in a request",
    "max_options": "options in a question, up to 26",
    "max_capture_bytes": "size of a response with a capture",
    "max_queued_requests": "requests accepted and not yet answered",
    "max_queued_bytes": "size of those together",
    "max_subscribers": "open streams of records",
}


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def int32(text: str) -> int:
    """One that the protocol can carry. The server judges the rest."""
    if not text.isdecimal() or int(text) >= 1 << 31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number below 2^31")
    return int(text)


def unicode_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise argparse.ArgumentTypeError("it holds bytes that are not UTF-8") from None
    return text


def positive_float(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive, finite number")


def add_layer_flag(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument(
        "--layer",
        action="append",
        default=[],
        type=int32,
        metavar="N",
        help=f"{meaning}, from 0; may be repeated (default: all)",
    )


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model",
        default=Settings.model,
        help="cua-s1 (the default), smolvlm (small; for trying the server), a hub id or a folder",
    )
    group.add_argument(
        "--adapter", help="a hub id or folder that holds text/ and multimodal/, or one adapter"
    )
    group.add_argument(
        "--random-weights",
        action="store_true",
        help="draw seeded weights from the configuration files; the answers mean nothing",
    )
    group.add_argument("--modality", choices=MODALITIES, help="load and serve only this")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    group.add_argument(
        "--dtype", choices=get_args(DType), help="default: bfloat16 on a GPU, float32 on a CPU"
    )
    _add_number(group, "max_pixels", "scale larger images down to this area")


def add_cache_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument_group("state cache").add_argument(
        "--cache-mib",
        type=int32,
        default=Settings.cache_mib,
        metavar="N",
        help="device memory for screens seen before; 0 keeps none (default: %(default)s)",
    )


def add_graph_flags(parser: argparse.ArgumentParser, *, with_mode: bool) -> None:
    """`with_mode` is false for the commands that go through every mode."""
    group = parser.add_argument_group("CUDA graphs")
    if with_mode:
        _add_switch(group, "graph", "use graphs on a GPU")
        group.add_argument(
            "--graph-mode",
            choices=get_args(GraphMode),
            default=Settings.graph_mode,
            help="capture a whole step (the default), or leave its attention layers eager",
        )
    for name, meaning in _GRAPH_BOUNDS.items():
        _add_number(group, name, meaning)


def add_telemetry_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("telemetry")
    _add_switch(group, "telemetry", "serve StreamRecords and requests' captures")
    _add_number(group, "telemetry_ring_mib", "device memory for records on their way to the host")
    _add_number(group, "telemetry_queue_mib", "unread records to keep for each subscriber")


def add_limit_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("limits")
    for name, meaning in _LIMITS.items():
        _add_number(group, name, meaning)
    group.add_argument(
        "--max-step-seconds",
        type=positive_float,
        metavar="SECONDS",
        help="exit if a step takes longer (default: 60 on a GPU, 3600 on a CPU)",
    )


def settings_from(parsed: argparse.Namespace) -> Settings:
    names = {field.name for field in dataclasses.fields(Settings)}
    return Settings(**{name: value for name, value in vars(parsed).items() if name in names})


def flags_for(settings: Settings) -> list[str]:
    """The inverse of `settings_from`."""
    flags = []
    for name, value in vars(settings).items():
        if value or type(value) is int:
            flags.append(_flag(name) if value is True else f"{_flag(name)}={value}")
        elif getattr(Settings, name) is True:
            flags.append(_flag(f"no_{name}"))
    return flags


def in_each_mode(settings: Settings, has_graphs: bool) -> dict[str, Settings]:
    """By the mode's name, eager first."""
    modes = {"eager": dataclasses.replace(settings, graph=False)}
    if has_graphs:
        modes["segmented"] = dataclasses.replace(settings, graph=True, graph_mode="segmented")
        modes["whole"] = dataclasses.replace(settings, graph=True, graph_mode="whole")
    return modes


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _add_switch(group: argparse._ArgumentGroup, name: str, meaning: str) -> None:
    group.add_argument(
        _flag(name),
        action=argparse.BooleanOptionalAction,
        default=True,
        help=f"{meaning} (default: yes)",
    )


def _add_number(group: argparse._ArgumentGroup, name: str, meaning: str) -> None:
    group.add_argument(
        _flag(name),
        type=positive_int,
        default=getattr(Settings, name),
        metavar="N",
        help=f"{meaning} (default: %(default)s)",
    )
