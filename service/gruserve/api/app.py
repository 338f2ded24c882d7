"""The ASGI app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from gruserve import fatal
from gruserve.api import page, problems
from gruserve.api.compat import oip, tfserving
from gruserve.api.context import Context, check_store
from gruserve.api.guard import Guard, GuardMiddleware
from gruserve.api.http import routes
from gruserve.api.http.openapi import add_docs
from gruserve.api.uvicorn.http import STATE_KEY, DirectRoutes
from gruserve.api.websocket import routes as sockets
from gruserve.catalog.catalog import Catalog
from gruserve.engine.device import choose_device
from gruserve.errors import Refusal
from gruserve.settings import Settings

SUMMARY = "GRU sequence models, with streaming sessions whose steps are never doubled or mixed."
ROUTING_CODES = {404: "unknown_route", 405: "wrong_method"}


def load_catalog(settings: Settings) -> Catalog:
    if not settings.paths:
        raise Refusal("nothing to serve; name a checkpoint, a bundle or a folder of them, or set GRUSERVE_PATHS")
    check_store(settings)
    catalog = Catalog(
        settings.paths,
        bundle_dir=settings.bundle_dir,
        device=choose_device(settings.device),
        workers=settings.workers,
        allow_code=settings.allow_code,
    )
    try:
        # The user's cache outlasts projects, so what it holds may be long forgotten.
        catalog.load(fall_back=settings.bundle_dir is not None)
    except BaseException:
        catalog.close()
        raise
    return catalog


def grpc_door_type() -> Any:
    try:
        from gruserve.api.grpc.server import GrpcDoor
    except ModuleNotFoundError as error:
        raise Refusal(
            '--grpc-port needs the grpc extra; in a checkout of gruserve, run: pip install ".[grpc]"'
        ) from error
    return GrpcDoor


def open_context(settings: Settings, metrics_folder: Path | None = None) -> Context:
    return Context(settings, load_catalog(settings), metrics_folder=metrics_folder)


def create_app(settings: Settings) -> FastAPI:
    """Converts and loads the models, and gives an app to run or to mount in another.

    A mounted app gets no lifespan, so its host must enter `app.router.lifespan_context(app)` for sessions to be saved.
    """
    return app_of(open_context(settings), settings.shutdown_timeout)


def app_of(context: Context, patience_s: float = 0) -> FastAPI:
    """patience_s: what steps in flight get as the lifespan ends. Our own server has waited for them by then."""
    settings = context.settings
    guard = Guard(settings)
    if settings.grpc_port is not None:
        context.grpc_door = grpc_door_type()(context, guard)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
        if door := context.grpc_door:
            await door.start()
        context.start()
        try:
            yield {STATE_KEY: DirectRoutes(context, guard)}
        finally:
            try:
                if door:
                    await door.stop()
                await context.close(patience_s)
            except Exception as error:
                fatal.stop_server(f"sessions may not have been saved: {error}")
                raise

    app = FastAPI(
        title="gruserve",
        version=version("gruserve"),
        summary=SUMMARY,
        lifespan=lifespan,
        openapi_url=None,
        exception_handlers={HTTPException: _routing_problem},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.context = context
    app.include_router(routes.router)
    app.include_router(sockets.router)
    app.include_router(oip.router)
    app.include_router(tfserving.router)
    app.include_router(page.router)
    add_docs(app, context)
    app.add_middleware(GuardMiddleware, context=context, guard=guard)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
        )
    return app


async def _routing_problem(request: Request, error: HTTPException) -> Response:
    detail = f"{request.method} {request.scope['path']!r:.200} is not served; /docs lists the routes"
    problem = problems.problem(error.status_code, ROUTING_CODES.get(error.status_code, "bad_input"), detail)
    return problems.response_to(request.scope, problem, error.headers)
