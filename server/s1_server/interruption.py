"""Ends calls wherever they wait, with a cause that their clients are told. On the event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from s1_engine.core.errors import Unavailable


class Interruption:
    def __init__(self) -> None:
        self._scopes: set[asyncio.Timeout] = set()
        self._cause = ""

    @contextlib.asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        """Raises `Unavailable` once it is interrupted."""
        if self._cause:
            raise Unavailable(self._cause)
        try:
            async with asyncio.timeout(None) as scope:
                self._scopes.add(scope)
                try:
                    yield
                finally:
                    self._scopes.discard(scope)
        except TimeoutError:
            if scope.expired():
                raise Unavailable(self._cause) from None
            raise

    def interrupt(self, cause: str) -> None:
        self._cause = self._cause or cause
        while self._scopes:
            self._scopes.pop().reschedule(0)
