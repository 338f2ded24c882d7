"""The two busy routes, from a body to a reply. FastAPI and the direct path both answer with these."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gruserve.api import binary, replies, requests
from gruserve.api.bodies import SMALL_BODY_BYTES
from gruserve.api.context import Context
from gruserve.api.float_json import parse_floats
from gruserve.api.schemas import PredictRequest, StepRequest
from gruserve.arguments import read_extras
from gruserve.engine.batches import Batch
from gruserve.engine.codec import Codec
from gruserve.errors import BadInput
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import Packing
from gruserve.sessions.record import Session
from gruserve.sessions.steps import Reply

MAX_PLANS = 64


def is_binary(content_type: str) -> bool:
    return content_type.partition(";")[0].strip().lower() == binary.MEDIA_TYPE


async def predict_json(context: Context, chunks: Sequence[bytes], is_gone: Callable[[], bool]) -> list[bytes]:
    service, batches = context.service, None
    if sum(map(len, chunks)) <= SMALL_BODY_BYTES and (floats := parse_floats(b"".join(chunks))) is not None:
        # A fault is told in the terms of the JSON, so the general way has to find it again.
        with suppress(BadInput):
            request = requests.read_head(floats, PredictRequest)
            model = await service.versions.choose(request.model, request.version)
            if (codec := service.versions.codec(model)).takes_only_floats:
                batches = requests.read_batches(floats, codec)
    if batches is None:
        async with context.bodies.parse(chunks) as document:
            request = await document.apply(requests.read_head, PredictRequest)
            model = await service.versions.choose(request.model, request.version)
            batches = await document.apply(requests.read_batches, codec := service.versions.codec(model))
    extras = read_extras(request.generate, request.top, is_gone)
    async with context.predicting(codec, batches):
        answer = await service.predict(model, batches, return_state=bool(request.return_state), extras=extras)
        return await replies.encode_answer({"model": model.name, "version": model.version}, answer, codec)


async def predict_binary(context: Context, chunks: Sequence[bytes]) -> list[bytes]:
    service, small = context.service, sum(map(len, chunks)) <= SMALL_BODY_BYTES
    body = b"".join(chunks) if small else await asyncio.to_thread(b"".join, chunks)
    head = binary.head_of(body)
    plan = context.plans.get(head)
    if plan is not None and plan.size == len(body) and plan.model is context.catalog.current(plan.request.model):
        model, codec, request, batches = plan.model, plan.codec, plan.request, [plan.batch_of(body)]
    else:
        header = requests.parse_json(head[binary.HEADER_SIZE.size :])
        request = requests.read_head(header, PredictRequest)
        if request.generate is not None or request.top is not None:
            raise BadInput("generate and top need a body of JSON")
        model = await service.versions.choose(request.model, request.version)
        codec = service.versions.codec(model)
        arguments = header, body, len(head), codec
        batches = _read_binary(*arguments) if small else await asyncio.to_thread(_read_binary, *arguments)
        has_lengths = any(tensor.counts for tensor in model.signature.inputs)
        if (
            small
            and not request.state
            and not has_lengths
            and request.version in (None, model.version)
            and len(context.plans) < MAX_PLANS
        ):
            context.plans[head] = binary.Plan(model, codec, request, batches[0], len(head))
    async with context.predicting(codec, batches):
        answer = await service.predict(model, batches, return_state=bool(request.return_state))
        reply = {"model": model.name, "version": model.version, "outputs": answer.outputs}
        return binary.predict_reply(reply if answer.state is None else reply | {"state": answer.state})


async def step_json(
    context: Context, key: str, chunks: Sequence[bytes], number: int, is_gone: Callable[[], bool], *, pipelined: bool
) -> Reply:
    service = context.service
    if sum(map(len, chunks)) <= SMALL_BODY_BYTES:
        return await service.step(key, *requests.read_step(b"".join(chunks), number, is_gone), pipelined=pipelined)
    async with context.bodies.parse(chunks) as document:
        head = await document.apply(requests.read_head, StepRequest)
        number, extras = requests.number_of(head, number), read_extras(head.generate, head.top, is_gone)
        reader = await service.layout_of(await service.peek(key))
        tag, data = await document.apply(requests.read_step_inputs, reader)

    def read_already(layout: Layout, session: Session) -> tuple[Packing, bytes]:
        reader.require_fit(session)
        return layout.sent.tagged(tag), data

    return await service.step(key, read_already, number, extras, pipelined=pipelined)


def _read_binary(header: Any, body: bytes, start: int, codec: Codec) -> list[Batch]:
    return requests.read_batches(binary.read_tensors(header, body, start, codec), codec)
