"""The WebSocket routes."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.websockets import WebSocketState

from gruserve.api.guard import KEY_SUBPROTOCOL, OWNER
from gruserve.api.http.routes import service_of
from gruserve.api.problems import problem_of
from gruserve.api.schemas import MAX_STEP
from gruserve.api.websocket.channels import Channel, SessionChannel, StreamChannel
from gruserve.errors import BadInput
from gruserve.sessions.step import UNNUMBERED

# An ASGI extension of our own server: a coroutine function that carries a channel's messages without ASGI.
DIRECT = "gruserve.direct"
SUBPROTOCOL = "gruserve"
POLICY_VIOLATION, TRY_AGAIN_LATER = 1008, 1013

router = APIRouter()


@router.websocket("/sessions/{id}/stream")
async def session_stream(id: str, socket: WebSocket) -> None:
    service, owner = service_of(socket), socket.scope[OWNER]
    with suppress(WebSocketDisconnect, OSError):
        try:
            number = _first_number(socket.query_params.get("step"))
            await service.sessions.peek(owner + id)
        except Exception as error:
            # A browser can't read the refusal of a handshake.
            problem = problem_of(error)
            await _accept(socket)
            await socket.send_text(problem.body.decode())
            await socket.close(POLICY_VIOLATION if problem.status < 500 else TRY_AGAIN_LATER)
        else:
            await _carry(socket, SessionChannel(service, owner, id, number))


@router.websocket("/stream")
async def stream(socket: WebSocket) -> None:
    with suppress(WebSocketDisconnect, OSError):
        await _carry(socket, StreamChannel(service_of(socket), socket.scope[OWNER]))


def _first_number(text: str | None) -> int:
    if text is None:
        return UNNUMBERED
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= MAX_STEP):
        raise BadInput(f"step in the URL must be a whole number from 0 up, but is {text!r:.40}")
    return int(text)


async def _accept(socket: WebSocket) -> None:
    """A browser that offers subprotocols insists on getting one back: if possible, not the one that holds its key."""
    offered = socket.scope.get("subprotocols", ())
    await socket.accept(
        min(offered, key=lambda name: (name != SUBPROTOCOL, name.startswith(KEY_SUBPROTOCOL)), default=None)
    )


async def _carry(socket: WebSocket, channel: Channel) -> None:
    await _accept(socket)
    if (direct := socket.scope.get("extensions", {}).get(DIRECT)) is not None:
        await direct(channel)
        return
    answers: asyncio.Queue[tuple[bytes, bool]] = asyncio.Queue()
    channel.reply = lambda data, text: answers.put_nowait((data, text))
    while (message := await socket.receive())["type"] == "websocket.receive":
        text = message.get("text")
        channel.take(message["bytes"] if text is None else text.encode(), text is not None)
        data, is_text = await answers.get()
        # A client that has closed takes no replies, but the steps that it sent before still count.
        if socket.application_state is WebSocketState.CONNECTED:
            with suppress(WebSocketDisconnect):
                await (socket.send_text(data.decode()) if is_text else socket.send_bytes(data))
