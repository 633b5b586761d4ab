"""Keeps web pages out. A browser lets any page send to this port, loopback included.

A page's requests carry its `Origin`. A page can also point its own name at loopback, which makes it
this server's origin, but that name is then in `Host`.
"""

import functools
import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from s1_server.errors import PermissionDenied

_ADVICE = "if it is yours, name it with --allowed-host"


def check(headers: Mapping[str, str], allowed_hosts: Collection[str], is_exposed: bool) -> None:
    """Beyond loopback a server has names that it cannot know, so any `Host` will do there."""
    host, origin = headers.get("Host", ""), headers.get("Origin")
    is_known = (name := _host_name(f"//{host}")) in allowed_hosts or _is_loopback(name)
    if host and not (is_known or is_exposed):
        raise PermissionDenied(f"the Host header does not name this machine; {_ADVICE}")
    if origin and _host_name(origin) not in allowed_hosts:
        is_own = is_known and origin.partition("://")[2] == host
        if not is_own:
            raise PermissionDenied(f"requests from another Origin are refused; {_ADVICE}")


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


@functools.lru_cache
def _is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
