"""Runs the app on uvicorn, in this process or in several."""

import asyncio
import gc
import logging
import os
import signal
import socket
import ssl
import sys
import tempfile
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors import Multiprocess

from gruserve import fatal
from gruserve.api.app import app_of, grpc_door_type, load_catalog, open_context
from gruserve.api.logs import configure_logs
from gruserve.api.uvicorn.http import DirectHttp
from gruserve.api.uvicorn.websocket import DirectSocket
from gruserve.engine.memory import keep_working_memory
from gruserve.errors import Refusal
from gruserve.settings import Settings

# Longer than a load balancer's usual minute, so that it is never this side that closes a connection about to be used.
KEEP_ALIVE_S = 75
WORKER_SILENCE_S = 60
YOUNG_OBJECTS = 20_000
EXIT_PATIENCE_S = 0.5
FAILED = 1
EXIT_CODES = {signal.SIGTERM: 0, signal.SIGINT: 130}

log = logging.getLogger("gruserve.api")


class Workers(Multiprocess):
    """Replaces a worker that ends, but stops when none is left that got as far as serving."""

    _serving: object = None

    def keep_subprocess_alive(self) -> None:
        if self.should_exit.is_set():
            return
        if self._serving in self.processes:
            super().keep_subprocess_alive()
        else:
            running = [worker for worker in self.processes if worker.exitcode is None]
            self._serving = next((worker for worker in running if worker.is_ready(timeout=0.5)), None)
            if not running:
                self.should_exit.set()
        if self.should_exit.is_set():
            fatal.stop_server("its workers fail to start; the lines above have the cause")


def serve(settings: Settings) -> None:
    configure_logs(settings)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(FAILED if fatal.happened.is_set() else 0))
    _check_tls(settings)
    with _bind(settings.host, settings.port, "--port") as listener:
        if settings.grpc_port is not None:
            if settings.grpc_port == listener.getsockname()[1]:
                raise Refusal("--grpc-port must differ from --port")
            grpc_door_type()
            _bind(settings.host, settings.grpc_port, "--grpc-port").close()
        if settings.workers == 1:
            config = uvicorn_config(settings, _start(settings))
            _announce(listener, settings)
            # Uvicorn raises the signal again once it has stopped.
            for number in EXIT_CODES:
                signal.signal(number, _exit)
            uvicorn.Server(config).run([listener])
        else:
            # Converts once for all workers, and refuses here what each of them would refuse.
            load_catalog(settings).close()
            _announce(listener, settings)
            with tempfile.TemporaryDirectory(prefix="gruserve-metrics-") as folder:
                start = partial(_start_worker, settings, Path(folder))
                Workers(uvicorn_config(settings, start, factory=True), [listener]).run()
            if fatal.happened.is_set():
                sys.exit(FAILED)


def _exit(number: int, frame: object) -> None:
    code = FAILED if fatal.happened.is_set() else EXIT_CODES[signal.Signals(number)]
    # Python waits for its threads at exit, and one may be in a run that nothing can interrupt.
    timer = threading.Timer(EXIT_PATIENCE_S, os._exit, [code])
    timer.daemon = True
    timer.start()
    sys.exit(code)


def _stop_if_fatal() -> None:
    fatal.happened.wait()
    signal.raise_signal(signal.SIGTERM)


def _start(settings: Settings, metrics_folder: Path | None = None) -> FastAPI:
    app = app_of(context := open_context(settings, metrics_folder))
    if context.grpc_door is not None:
        app.router.lifespan_context = partial(_stopping_both, app.router.lifespan_context, context.grpc_door)
    # A full collection over everything imported would stall steps for tens of milliseconds.
    gc.collect()
    gc.freeze()
    # A closed connection is a cycle that has grown old, so the older generations must not wait for many collections.
    gc.set_threshold(YOUNG_OBJECTS, 0, 0)
    keep_working_memory()
    threading.Thread(target=_stop_if_fatal, name="gruserve-fatal", daemon=True).start()
    return app


@asynccontextmanager
async def _stopping_both(lifespan: Any, grpc_door: Any, app: FastAPI) -> AsyncIterator[Any]:
    """gRPC starts to stop at the signal, and not only once uvicorn has waited for its own connections."""

    def handle(uvicorns: Any, number: int, frame: object) -> None:
        uvicorns(number, frame)
        loop.call_soon_threadsafe(grpc_door.stop)

    loop = asyncio.get_running_loop()
    async with lifespan(app) as state:
        for number in EXIT_CODES:
            signal.signal(number, partial(handle, signal.getsignal(number)))
        yield state


def _start_worker(settings: Settings, metrics_folder: Path) -> FastAPI:
    configure_logs(settings)
    return _start(settings, metrics_folder)


def _check_tls(settings: Settings) -> None:
    try:
        if settings.tls_cert is not None:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        problem = f"--tls-cert {settings.tls_cert} and --tls-key {settings.tls_key} can't be used ({error})"
        raise Refusal(f"{problem}; give a certificate and its key, both in PEM and with no password") from None


def uvicorn_config(settings: Settings, app: Any, *, factory: bool = False) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        factory=factory,
        workers=settings.workers,
        http=DirectHttp,
        ws=DirectSocket,
        ws_max_size=settings.max_body_bytes,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=settings.shutdown_timeout,
        timeout_worker_healthcheck=WORKER_SILENCE_S,
    )


def _bind(host: str, port: int, flag: str) -> socket.socket:
    """Before the models load, so that a port in use is refused at once. Listening starts after."""
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda option: option[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise Refusal(f"can't listen on {host}:{port} ({error}); choose another --host or {flag}") from None
    return listener


def _announce(listener: socket.socket, settings: Settings) -> None:
    host, port = listener.getsockname()[:2]
    url = f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    log.info("serving on %s", url, extra={"url": url})
    if not settings.api_keys and not host.startswith(("127.", "::1")):
        log.warning("whoever can reach %s may use it; set GRUSERVE_API_KEYS to require a key", url)
