"""Applies `Access` to gRPC calls, before any of their messages is read."""

import hashlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection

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
    def __init__(self, service_names: list[str], callers: Callers) -> None:
        super().__init__(service_names)
        self._callers = callers

    async def ServerReflectionInfo(
        self, requests: AsyncIterator[Any], context: grpc.aio.ServicerContext
    ) -> AsyncIterator[Any]:
        try:
            self._callers.let_in(context, None)
        except Unauthenticated as error:
            await context.abort(*statuses.of(error))
        async for response in super().ServerReflectionInfo(requests, context):
            yield response
