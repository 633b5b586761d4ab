"""Makes flags from a function's parameters and docstring, with Cyclopts.

A parameter that is a dataclass gives one flag for each field. Every integer flag is a whole number,
and every float flag is positive, unless it is a `Fraction`.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import cyclopts
from cyclopts import Parameter, Token, validators

from s1_engine.core.errors import LoadError
from s1_engine.core.settings import GraphBounds, ModelSettings, Settings
from s1_server.cli.terminal import UsageError

_Result = TypeVar("_Result")

ENV_PREFIX = "S1_"
# Only the flags marked with this are read from the environment. Otherwise a client would take the
# S1_TLS_CERT of the server that it runs beside.
FROM_ENV = Parameter(allow_config=True, negative_bool="no-")

SettingsFlags = Annotated[Settings, FROM_ENV, Parameter(name="*", group="Settings")]
ModelFlags = Annotated[ModelSettings, FROM_ENV, Parameter(name="*", group="Model")]
GraphFlags = Annotated[GraphBounds, FROM_ENV, Parameter(name="*", group="CUDA graphs")]


def call(function: Callable[..., _Result], name: str, arguments: Sequence[str]) -> _Result:
    """Calls the function with its parsed flags. A flag outranks its environment variable."""
    app = cyclopts.App(
        name,
        default_command=function,
        config=cyclopts.config.Env(ENV_PREFIX),
        default_parameter=Parameter(
            converter=_convert,
            allow_config=False,
            allow_repeating=True,
            negative_bool=(),
            negative_iterable=(),
        ),
        help_format="plaintext",
        version_flags=(),
        print_error=False,
        exit_on_error=False,
    )
    try:
        command, bound, _ = app.parse_args(_attach(arguments))
    except (cyclopts.CycloptsError, LoadError) as error:  # `Settings` checks its own bounds.
        raise UsageError(error) from None
    return command(*bound.args, **bound.kwargs)


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def flags_for(settings: Settings) -> list[str]:
    """Returns the arguments that parse back to these settings."""
    return [
        f"{flag_name(key)}={value}" for key, value in vars(settings).items() if value is not None
    ]


def _attach(arguments: Sequence[str]) -> list[str]:
    """Joins a value such as "- button" to its flag, or its hyphen would make it a flag too."""
    attached: list[str] = []
    for argument in arguments:
        if re.match(r"-[^=]* ", argument) and attached and re.fullmatch(r"--[\w-]+", attached[-1]):
            argument = f"{attached.pop()}={argument}"
        attached.append(argument)
    return attached


def _convert(hint: Any, tokens: Sequence[Token], minimum: int = 0) -> Any:
    """Refuses values that Cyclopts would let through, such as 1.5 for an integer."""
    types = {hint, *get_args(hint)}
    for token in tokens:
        text, name = token.value, token.keyword or ""
        if token.source == "env" and not text:
            raise UsageError(f"{name} is empty; unset it, or give it a value")
        if token.source == "env" and name.endswith("_PORT") and "://" in text:
            service = name.removesuffix("_PORT").lower().replace("_", "-")
            raise UsageError(
                f"{name} is {text}, as Kubernetes sets it for a Service named {service}; pass "
                f"{flag_name(name.removeprefix(ENV_PREFIX).lower())}, or set {name} to a number"
            )
        source = name if token.source == "env" else f"argument {name}"
        if int in types and not (text.isdecimal() and int(text) >= minimum):
            raise UsageError(f"{source}: {text!r} is not a whole number of at least {minimum}")
        if float in types and not _is_positive(text):
            raise UsageError(f"{source}: {text!r} is not a positive, finite number")
        if str in types and Path not in types and re.search("[\ud800-\udfff]", text):
            raise UsageError(f"{source}: it holds bytes that are not UTF-8")
    return cyclopts.convert(hint, tokens)


def _is_positive(text: str) -> bool:
    try:
        return 0 < float(text) < math.inf
    except ValueError:
        return False


def _convert_fraction(_: Any, tokens: Sequence[Token]) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(tokens[-1].value)) <= 1:
            return value
    raise UsageError(f"argument {tokens[-1].keyword}: {tokens[-1].value!r} is not from 0 to 1")


Fraction = Annotated[float, Parameter(converter=_convert_fraction)]
PositiveInt = Annotated[int, Parameter(converter=functools.partial(_convert, minimum=1))]
INT32 = Parameter(validator=validators.Number(lt=2**31))  # The protocol can carry no more.
