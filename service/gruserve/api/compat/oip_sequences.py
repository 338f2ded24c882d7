"""Triton's sequence extension. A sequence is a session, with a session's lifetime, store and guarantees."""

import hashlib
import re
from contextlib import suppress
from typing import Any

from gruserve.api.compat.oip_wire import InferRequest, check_outputs
from gruserve.api.compat.versions import Call
from gruserve.arguments import ID_PATTERN, UNNUMBERED
from gruserve.bundle import Array, Manifest
from gruserve.errors import BadInput, GruserveError, SessionExists, SessionExpired, UnknownSession, VersionMismatch
from gruserve.sessions.layout import Layout
from gruserve.sessions.packing import Packing
from gruserve.sessions.record import Session

_is_id = re.compile(ID_PATTERN).fullmatch


def session_id_of(model: str, sequence_id: int | str) -> str:
    """Each model has sequences of its own. Where it can, the id stays readable for use with /sessions."""
    readable = f"v2:{model}:{sequence_id}"
    if ":" not in model and _is_id(readable):
        return readable
    return "v2:" + hashlib.sha256(repr((model, str(sequence_id))).encode()).hexdigest()


class SequenceStep:
    def __init__(self, call: Call, infer: InferRequest, arrays: dict[str, Array]) -> None:
        self._call, self._infer, self._arrays = call, infer, arrays
        self._service, self._parameters = call.context.service, infer.parameters
        self._key = call.owner + session_id_of(call.name, infer.parameters.sequence_id)
        self._final = infer.parameters.sequence_end and infer.parameters.step is not None and bool(arrays)
        self._version = call.wanted

    @property
    def _title(self) -> str:
        return f"sequence {self._parameters.sequence_id!r:.100}"

    async def apply(self) -> tuple[Manifest, dict[str, Array], int | None]:
        """The model that answered, its outputs with a batch axis of one row, and the step's number."""
        if self._version is not None and self._version.isdecimal():
            # Its sessions keep to a number even when its folder has gone.
            known = self._call.context.catalog.version_of(self._call.name, self._version)
            self._version = known or (await self._call.model()).version
        created = self._parameters.sequence_start and await self._start()
        try:
            answer = await self._step()
        except UnknownSession:
            await self._call.model()
            raise UnknownSession(f"{self._title} has not started, or has ended; send sequence_start") from None
        except SessionExpired:
            raise SessionExpired(f"{self._title} expired while it was idle; send sequence_start") from None
        except GruserveError:
            # A refused start must leave nothing behind, or the corrected one would be refused too.
            with suppress(GruserveError):
                if created and (await self._service.peek(self._key)).step == 0:
                    await self._service.delete(self._key)
            raise
        if self._parameters.sequence_end:
            # The step stands and must be answered; a sequence that can't be deleted now expires.
            with suppress(GruserveError):
                await self._service.delete(self._key, keep_reply=self._final)
        return answer

    async def _start(self) -> bool:
        model = await self._call.model()
        layout = self._service.versions.layout(model, self._parameters.window)
        start = layout.read_start(self._inputs(layout)[0])
        if self._call.context.settings.restart_sequences and self._parameters.step != 0:
            with suppress(UnknownSession, SessionExpired):
                await self._service.delete(self._key)
        try:
            await self._service.open(self._key, model, layout, *start)
        except SessionExists:
            if self._parameters.step == 0:
                return False
            problem = f"{self._title} has started already, and a second start would lose its state"
            way_out = "end it with sequence_end, choose another sequence_id, or serve with --restart-sequences"
            raise SessionExists(f"{problem}; {way_out}") from None
        return True

    async def _step(self) -> tuple[Manifest, dict[str, Array], int | None]:
        if self._parameters.sequence_end and not self._arrays:
            self._check(session := await self._service.peek(self._key))
            return (await self._service.layout_of(session)).codec.manifest, {}, None
        number = UNNUMBERED if self._parameters.step is None else self._parameters.step
        reply = await self._service.step(self._key, self._read, number, final=self._final)
        manifest, outputs = reply.layout.codec.manifest, reply.arrays()
        arrays, timed = self._arrays, [t for t in manifest.signature.inputs if t.time_axis in t.added_axes]
        is_one_call = timed and all(arrays[tensor.name].ndim < len(tensor.shape) for tensor in timed)
        for tensor in manifest.signature.outputs if outputs else ():
            if (axis := tensor.batch_axis) is not None:
                outputs[tensor.name] = outputs[tensor.name][(slice(None),) * axis + (None, ...)]
            if is_one_call and tensor.time_axis in tensor.added_axes:
                outputs[tensor.name] = outputs[tensor.name].squeeze(tensor.time_axis)
        return manifest, outputs, reply.step

    def _check(self, session: Session) -> None:
        if session.model != self._call.name:
            raise SessionExists(f"the session of {self._title} belongs to another model; choose another sequence_id")
        if self._version not in (None, session.version):
            raise VersionMismatch(f"{self._title} runs on version {session.version}; name that one, or none")

    def _read(self, layout: Layout, session: Session) -> tuple[Packing, bytes]:
        self._check(session)
        check_outputs(self._infer, layout.codec.signature.outputs)
        given, stepped = self._inputs(layout)
        if given and layout.read_start(given)[0] != session.given:
            raise BadInput(f"inputs {list(given)} have no time axis, so they must stay as they were at sequence_start")
        return layout.read_arrays(stepped)

    def _inputs(self, layout: Layout) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those that a session is given once, and those of a step, without their batch axis."""
        rows: dict[str, Any] = dict(self._arrays)
        for tensor in layout.codec.signature.inputs:
            if (array := rows.get(tensor.name)) is None or tensor.batch_axis is None:
                continue
            text = array.dtype.hasobject
            axis = 0 if text else tensor.batch_axis
            ranks = len(tensor.shape), len(tensor.shape) - (tensor.time_axis in tensor.added_axes)
            if array.shape[axis : axis + 1] != (1,) or not (text or array.ndim in ranks):
                problem = f"input {tensor.name!r} must have shape {list(tensor.shape)} with a batch of 1 in a sequence"
                raise BadInput(f"{problem}, but has {list(array.shape)}", tensor=tensor.name)
            rows[tensor.name] = array.squeeze(axis)
        return {tensor.name: rows.pop(tensor.name) for tensor in layout.given.tensors if tensor.name in rows}, rows
