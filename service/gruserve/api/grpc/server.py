"""Serves gRPC on the event loop of the HTTP server, with its keys, limits and metrics."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from gruserve.api.context import Context
from gruserve.api.grpc import plain
from gruserve.api.grpc.stream import InferStream
from gruserve.api.grpc.tfserving import Serving
from gruserve.api.grpc.triton import Inference
from gruserve.api.guard import NOBODY, Guard
from gruserve.api.held import NO_ROOM, UNCOUNTED_BYTES, Hold
from gruserve.api.problems import problem_of
from gruserve.errors import GruserveError, Overloaded, Refusal
from gruserve.protocols import message_type, pool

Code = grpc.StatusCode
CODES = {
    401: Code.UNAUTHENTICATED, 403: Code.PERMISSION_DENIED, 404: Code.NOT_FOUND, 409: Code.FAILED_PRECONDITION,
    410: Code.NOT_FOUND, 413: Code.RESOURCE_EXHAUSTED, 422: Code.INVALID_ARGUMENT, 429: Code.RESOURCE_EXHAUSTED,
    503: Code.UNAVAILABLE,
}  # fmt: skip
SERVICES = {
    "inference.GRPCInferenceService": Inference,
    "tensorflow.serving.PredictionService": Serving,
    "tensorflow.serving.ModelService": Serving,
}
OPEN_METHODS = ("/ServerLive", "/ServerReady")
# A status travels in a header, and clients refuse large ones.
MAX_DETAIL_CHARACTERS = 1500

Method = Callable[[str, Any], Awaitable[Any]]

log = logging.getLogger("gruserve.api")


class GrpcDoor(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, context: Context, guard: Guard) -> None:
        self._context, self._guard = context, guard
        self._methods: dict[str, tuple[Any, Any]] = {
            f"/{name}/{method.name}": (door, method)
            for name, door in ((name, kind(context)) for name, kind in SERVICES.items())
            for method in pool().FindServiceByName(name).methods
        }
        self._streams: set[InferStream] = set()
        self._health = health.aio.HealthServicer()
        self._stopping: asyncio.Task[None] | None = None

    async def start(self) -> None:
        settings = self._context.settings
        options = {
            "grpc.max_receive_message_length": min(settings.max_body_bytes, 2**31 - 1),
            "grpc.so_reuseport": int(settings.workers > 1),
            # Clients may keep an idle stream alive with pings.
            "grpc.http2.max_ping_strikes": 0,
        }
        self._server = server = grpc.aio.server(handlers=[self], options=list(options.items()))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        for name in SERVICES:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        for module in health_pb2, reflection_pb2:
            pool().AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        reflection.enable_server_reflection([*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server, pool())
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        try:
            if settings.tls_cert and settings.tls_key:
                pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
                port = server.add_secure_port(f"{host}:{settings.grpc_port}", grpc.ssl_server_credentials([pair]))
            else:
                port = server.add_insecure_port(f"{host}:{settings.grpc_port}")
        except RuntimeError:
            raise Refusal(f"can't listen on {host}:{settings.grpc_port}; choose another --grpc-port") from None
        await server.start()
        self.port: int = port
        log.info("serving gRPC on %s:%d", host, port, extra={"grpc": f"{host}:{port}"})

    def stop(self) -> asyncio.Task[None]:
        """What has been accepted gets --shutdown-timeout."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        return self._stopping

    async def _stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        for stream in self._streams:
            stream.stop_reading()
        await self._server.stop(self._context.settings.shutdown_timeout)

    def service(self, details: Any) -> Any:
        if details.method not in self._methods:
            return None
        (door, method), route = self._methods[details.method], details.method
        try:
            keys = {name: value for name, value in details.invocation_metadata if name == "authorization"}
            owner = NOBODY if route.endswith(OPEN_METHODS) else self._guard.admit(keys)
        except GruserveError as error:
            # As a stream, so that no message of a stranger's is read.
            return grpc.stream_stream_rpc_method_handler(partial(self._refuse_stranger, route, error))
        takes, gives = message_type(method.input_type.full_name), message_type(method.output_type.full_name)
        if method.client_streaming:
            stream = partial(self._stream, route, door.ModelInfer, owner)
            return grpc.stream_stream_rpc_method_handler(stream, takes.FromString, gives.SerializeToString)
        unary = partial(self._unary, route, getattr(door, method.name), gives, owner)
        return grpc.unary_unary_rpc_method_handler(unary, takes.FromString, gives.SerializeToString)

    async def _refuse_stranger(self, route: str, error: Exception, requests: Any, call: Any) -> None:
        await call.abort(*self._refusal(route, error, perf_counter()))

    async def _unary(self, route: str, method: Method, gives: Any, owner: str, request: Any, call: Any) -> Any:
        start_s = perf_counter()
        try:
            # A caller that leaves must not cut a sequence's start or end in two.
            reply = await asyncio.shield(self._answer(route, method, owner, request, start_s))
            return ParseDict(reply, gives(), descriptor_pool=pool()) if isinstance(reply, dict) else reply
        except Exception as error:
            await call.abort(*self._refusal(route, error, start_s))

    async def _stream(self, route: str, method: Method, owner: str, requests: Any, call: Any) -> None:
        async def answer(request: Any) -> Any:
            start_s = perf_counter()
            try:
                return await self._answer(route, method, owner, request, start_s)
            except Exception as error:
                return self._refusal(route, error, start_s)[1]

        def submit(request: Any, done: Callable[[Any], None]) -> bool:
            start_s = perf_counter()

            def count(outcome: Any) -> None:
                if isinstance(outcome, Exception):
                    outcome = self._refusal(route, outcome, start_s)[1]
                elif outcome is not None:
                    self._context.metrics.meter(route).count(200, perf_counter() - start_s)
                done(outcome)

            return plain.submit(self._context, owner, request, count)

        self._streams.add(stream := InferStream(call, answer, submit))
        try:
            if self._stopping:
                stream.stop_reading()
            if not await stream.run():
                await call.abort(Code.UNAVAILABLE, "the server is stopping; reconnect")
        finally:
            self._streams.discard(stream)

    async def _answer(self, route: str, method: Method, owner: str, request: Any, start_s: float) -> Any:
        hold = Hold(self._context.bodies.held, bool) if (size := request.ByteSize()) > UNCOUNTED_BYTES else None
        if hold is not None:
            if not hold.reserve(size):
                raise Overloaded(NO_ROOM)
            hold.set(0, working=size)
        try:
            reply = await method(owner, request)
        finally:
            if hold is not None:
                hold.set(0)
        self._context.metrics.meter(route).count(200, perf_counter() - start_s)
        return reply

    def _refusal(self, route: str, error: Exception, start_s: float) -> tuple[Any, str]:
        status, body = problem_of(error)
        self._context.metrics.meter(route).count(status, perf_counter() - start_s)
        return CODES.get(status, Code.INTERNAL), json.loads(body)["detail"][:MAX_DETAIL_CHARACTERS]
