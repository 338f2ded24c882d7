"""The two busy routes, from a body to a reply. FastAPI and the direct path both answer with these."""

import asyncio
from collections.abc import Sequence
from typing import Any

from gruserve.api import binary, replies, requests
from gruserve.api.bodies import SMALL_BODY_BYTES
from gruserve.api.float_json import parse_floats
from gruserve.api.schemas import PredictRequest
from gruserve.api.service import Prediction, Service
from gruserve.engine.batches import Batch
from gruserve.engine.codec import Codec
from gruserve.errors import BadInput
from gruserve.sessions.step import UNNUMBERED, Step

MAX_PLANS = 64


def is_binary(content_type: str) -> bool:
    return content_type.partition(";")[0].strip().lower() == binary.MEDIA_TYPE


async def predict_json(service: Service, chunks: Sequence[bytes]) -> list[bytes]:
    if (prediction := await _predict_floats(service, chunks)) is None:
        async with service.bodies.parse(chunks) as document:
            prediction = await service.predict(document)
    return await replies.with_labels(prediction.as_reply(), service.versions.codec(prediction.model))


async def predict_binary(service: Service, chunks: Sequence[bytes]) -> list[bytes]:
    small = sum(map(len, chunks)) <= SMALL_BODY_BYTES
    body = b"".join(chunks) if small else await asyncio.to_thread(b"".join, chunks)
    head = binary.head_of(body)
    plan = service.plans.get(head)
    if plan is not None and plan.size == len(body) and plan.model is service.catalog.current(plan.request.model):
        model, codec, request, batches = plan.model, plan.codec, plan.request, [plan.batch_of(body)]
    else:
        header = requests.parse_json(head[binary.HEADER_SIZE.size :])
        request = requests.read_head(header, PredictRequest)
        model = await service.choose(request)
        codec = service.versions.codec(model)
        arguments = header, body, len(head), codec
        batches = _read_binary(*arguments) if small else await asyncio.to_thread(_read_binary, *arguments)
        if small and not request.state and not codec.scaled and len(service.plans) < MAX_PLANS:
            service.plans[head] = binary.Plan(model, codec, request, batches[0], len(head))
    prediction = await service.run(model, codec, batches, with_state=bool(request.return_state))
    return binary.predict_reply(prediction.as_reply())


async def step_json(
    service: Service, owner: str, session_id: str, chunks: Sequence[bytes], number: int = UNNUMBERED, *, pipelined: bool
) -> Step:
    if sum(map(len, chunks)) <= SMALL_BODY_BYTES:
        step = Step(owner + session_id, b"".join(chunks), number, pipelined, read=requests.read_json_step)
        return await service.stepper.apply(step)
    async with service.bodies.parse(chunks) as document:
        return await service.step(owner, session_id, document, number, pipelined=pipelined)


async def _predict_floats(service: Service, chunks: Sequence[bytes]) -> Prediction | None:
    """None unless the body is right, and holds only floats for a model that takes only floats. Then nothing has run."""
    if sum(map(len, chunks)) > SMALL_BODY_BYTES or (document := parse_floats(b"".join(chunks))) is None:
        return None
    try:
        request = requests.read_head(document, PredictRequest)
        model = await service.choose(request)
        codec = service.versions.codec(model)
        if not codec.takes_only_floats:
            return None
        batches = requests.read_batches(document, codec)
    except BadInput:
        return None
    return await service.run(model, codec, batches, with_state=bool(request.return_state))


def _read_binary(header: Any, body: bytes, start: int, codec: Codec) -> list[Batch]:
    return requests.read_batches(binary.read_tensors(header, body, start, codec), codec)
