"""The WebSocket routes."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.websockets import WebSocketState

from gruserve.api.context import context_of
from gruserve.api.guard import KEY_SUBPROTOCOL, OWNER
from gruserve.api.problems import problem_of
from gruserve.api.websocket.channels import Channel, SessionChannel, StreamChannel
from gruserve.arguments import UNNUMBERED, parse_number, whole_number

# An ASGI extension of our own server: a coroutine function that carries a channel's messages without ASGI.
DIRECT = "gruserve.direct"
SUBPROTOCOL = "gruserve"
POLICY_VIOLATION, TRY_AGAIN_LATER = 1008, 1013
STEP_FAILED = "a step failed; reconnect, and send again from that step"

router = APIRouter()


@router.websocket("/sessions/{id}/stream")
async def session_stream(id: str, socket: WebSocket) -> None:
    context, key = context_of(socket), socket.scope[OWNER] + id
    with suppress(WebSocketDisconnect, OSError):
        try:
            text = socket.query_params.get("step")
            number = UNNUMBERED if text is None else whole_number("step", parse_number(text))
            await context.service.peek(key)
        except Exception as error:
            # A browser can't read the refusal of a handshake.
            problem = problem_of(error)
            await _accept(socket)
            await socket.send_text(problem.body.decode())
            await socket.close(POLICY_VIOLATION if problem.status < 500 else TRY_AGAIN_LATER)
        else:
            await _carry(socket, SessionChannel(context, key, number))


@router.websocket("/stream")
async def stream(socket: WebSocket) -> None:
    with suppress(WebSocketDisconnect, OSError):
        await _carry(socket, StreamChannel(context_of(socket), socket.scope[OWNER]))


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
    # The next message is awaited early, since it may say that the client has left.
    coming = asyncio.ensure_future(socket.receive())
    channel.is_gone = lambda: socket.client_state is WebSocketState.DISCONNECTED
    while not channel.broken and (message := await coming)["type"] == "websocket.receive":
        coming = asyncio.ensure_future(socket.receive())
        text = message.get("text")
        channel.take(message["bytes"] if text is None else text.encode(), text is not None)
        data, is_text = await answers.get()
        # A client that has closed takes no replies, but the steps that it sent before still count.
        if socket.application_state is WebSocketState.CONNECTED:
            with suppress(WebSocketDisconnect):
                await (socket.send_text(data.decode()) if is_text else socket.send_bytes(data))
    coming.cancel()
    if channel.broken and socket.application_state is WebSocketState.CONNECTED:
        await socket.close(TRY_AGAIN_LATER, STEP_FAILED)
