"""Triton's sequence extension. A sequence is a session, with a session's lifetime, store and guarantees."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from starlette.requests import Request
from xxhash import xxh3_64_digest

from gruserve.api.bodies import Document
from gruserve.api.compat.oip_wire import InferRequest, check_outputs
from gruserve.api.compat.versions import named_model, wanted_version
from gruserve.api.guard import OWNER
from gruserve.api.http.routes import service_of
from gruserve.api.schemas import ID_PATTERN
from gruserve.api.service import window_for
from gruserve.bundle import Array, Tensor
from gruserve.engine.model import Model
from gruserve.errors import BadInput, GruserveError, SessionExists, SessionExpired, UnknownSession, VersionMismatch
from gruserve.sessions.layout import Layout
from gruserve.sessions.record import Session
from gruserve.sessions.step import Step, replay


def session_id_of(model: str, sequence_id: int | str) -> str:
    """Each model has sequences of its own. Where it can, the id stays readable for use with /sessions."""
    readable = f"v2:{model}:{sequence_id}"
    if ":" not in model and re.fullmatch(ID_PATTERN, readable):
        return readable
    return "v2:" + hashlib.sha256(repr((model, str(sequence_id))).encode()).hexdigest()


class SequenceStep:
    def __init__(self, request: Request, infer: InferRequest, arrays: dict[str, Array]) -> None:
        self._request, self._infer, self._arrays = request, infer, arrays
        self._service, self._owner = service_of(request), request.scope[OWNER]
        self._parameters = infer.parameters
        self._id = session_id_of(request.path_params["name"], infer.parameters.sequence_id)
        self._title = f"sequence {infer.parameters.sequence_id!r:.100}"

    async def apply(self) -> tuple[Model, dict[str, Array], int | None]:
        """The model that answered, its outputs with a batch axis of one row, and the step's number."""
        sessions, key = self._service.sessions, self._owner + self._id
        numbered_end = self._parameters.sequence_end and self._parameters.step is not None and bool(self._arrays)
        if numbered_end and not self._parameters.sequence_start and (ended := await sessions.ended(key)):
            return await self._step(ended)
        created = self._parameters.sequence_start and await self._start()
        try:
            answer = await self._step(await self._session())
        except GruserveError:
            # A refused start must leave nothing behind, or the corrected one would be refused too.
            with suppress(GruserveError):
                if created and (await self._session()).step == 0:
                    await sessions.delete(key)
            raise
        if self._parameters.sequence_end:
            # The step stands and must be answered; a sequence that can't be deleted now expires.
            with suppress(GruserveError):
                await (sessions.end if numbered_end else sessions.delete)(key)
        return answer

    async def _start(self) -> bool:
        model, window = await named_model(self._request), self._parameters.window
        window = False if window == 0 else window
        layout = self._service.versions.pin(model, window_for(model, window)).layout
        given = {name: value for name, value in self._rows(layout).items() if name in _names(layout.given.tensors)}
        creation = {"model": model.name, "version": model.version, "id": self._id, "window": window, "inputs": given}
        try:
            await self._service.create(self._owner, Document(creation))
        except SessionExists:
            if self._parameters.step == 0:
                return False
            problem = f"{self._title} has started already, and a second start would lose its state"
            raise SessionExists(f"{problem}; end it with sequence_end, or choose another sequence_id") from None
        return True

    async def _session(self) -> Session:
        try:
            return await self._service.sessions.peek(self._owner + self._id)
        except UnknownSession:
            await named_model(self._request)
            raise self._unknown() from None
        except SessionExpired:
            raise SessionExpired(f"{self._title} expired while it was idle; send sequence_start") from None

    def _unknown(self) -> UnknownSession:
        return UnknownSession(f"{self._title} has not started, or has ended; send sequence_start")

    def _replay_end(self, session: Session, layout: Layout, rows: dict[str, Any]) -> Step:
        if self._parameters.step != session.step - 1:
            raise self._unknown()
        packing, data = layout.read_step(rows)
        step = Step(self._id, data, session.step - 1, pipelined=False, layout=layout)
        replay(step, session, xxh3_64_digest(data, packing.seed))
        return step

    async def _step(self, session: Session) -> tuple[Model, dict[str, Array], int | None]:
        if session.model != self._request.path_params["name"]:
            raise SessionExists(f"the session {self._id!r} belongs to another model; choose another sequence_id")
        if wanted_version(self._request) not in (None, session.version):
            raise VersionMismatch(f"{self._title} runs on version {session.version}; name that one, or none")
        model, layout = await self._service.versions.of(session)
        if self._parameters.sequence_end and not self._arrays:
            return model, {}, None
        check_outputs(self._infer, model.signature.outputs)
        rows = self._rows(layout)
        given = {name: rows.pop(name) for name in _names(layout.given.tensors) if name in rows}
        if given and layout.read_given(given) != session.given:
            raise BadInput(f"inputs {list(given)} have no time axis, so they must stay as they were at sequence_start")
        if session.ended:
            step = self._replay_end(session, layout, rows)
        else:
            document = Document({"inputs": rows, "step": self._parameters.step})
            step = await self._service.step(self._owner, self._id, document)
        axes = {tensor.name: tensor.batch_axis for tensor in model.signature.outputs}
        outputs = {name: _with_batch(array, axes[name]) for name, array in step.arrays().items()}
        return model, outputs, step.applied

    def _rows(self, layout: Layout) -> dict[str, Any]:
        rows: dict[str, Any] = dict(self._arrays)
        for tensor in layout.codec.signature.inputs:
            if (array := rows.get(tensor.name)) is None or tensor.batch_axis is None:
                continue
            text = array.dtype.hasobject
            axis = 0 if text else tensor.batch_axis
            if array.shape[axis : axis + 1] != (1,) or not (text or array.ndim == len(tensor.shape)):
                problem = f"input {tensor.name!r} must have shape {list(tensor.shape)} with a batch of 1 in a sequence"
                raise BadInput(f"{problem}, but has {list(array.shape)}", tensor=tensor.name)
            rows[tensor.name] = array.squeeze(axis)
        return rows


def _names(tensors: Sequence[Tensor]) -> list[str]:
    return [tensor.name for tensor in tensors]


def _with_batch(array: Array, axis: int | None) -> Array:
    return array if axis is None else np.expand_dims(array, axis)
