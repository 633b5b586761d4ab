"""Applies `Access` to gRPC calls, before any of their messages is read."""

import hashlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection

from s1_engine.errors import Unavailable
from s1_engine.interruption import Interruption
from s1_server import statuses
from s1_server.access import Access, Right, Tokens, Unauthenticated


class Callers:
    def __init__(self, access: Access) -> None:
        self._tokens, self._has_client_certs = Tokens(access), bool(access.tls_client_ca)

    def let_in(self, context: grpc.aio.ServicerContext, right: Right | None) -> str:
        """Gives the caller's tenant: by its token, or without tokens by its certificate."""
        if self._tokens:
            metadata: Any = context.invocation_metadata() or ()
            values = [value for key, value in metadata if key == "authorization"]
            return self._tokens.tenant(values[0] if len(values) == 1 else "", right)
        if self._has_client_certs:
            return hashlib.sha256(b"".join(context.auth_context()["x509_pem_cert"])).hexdigest()
        return ""


class Reflection(reflection.aio.ReflectionServicer):
    """Its streams end with the server, since some tools keep one open."""

    def __init__(self, names: list[str], callers: Callers, interruption: Interruption) -> None:
        super().__init__(names)
        self._callers, self._interruption = callers, interruption

    async def ServerReflectionInfo(
        self, requests: AsyncIterator[Any], context: grpc.aio.ServicerContext
    ) -> None:
        try:
            self._callers.let_in(context, None)
            async with self._interruption.scope():
                async for response in super().ServerReflectionInfo(requests, context):
                    await context.write(response)
        except (Unauthenticated, Unavailable) as error:
            await context.abort(*statuses.of(error))
