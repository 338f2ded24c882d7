"""What a model's sessions take at creation and in each step, and what they keep in between."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh32_intdigest

from gruserve.bundle import Array, Axis, Tensor
from gruserve.bundle.axes import frame_axis
from gruserve.engine.codec import Codec
from gruserve.engine.gaps import filled, with_gaps
from gruserve.engine.tensors import TensorReader, without_batch
from gruserve.errors import BadInput, GruserveError, NotStreamable, TooLarge, VersionMismatch
from gruserve.sessions.listed import step_packer
from gruserve.sessions.packing import MAX_KEPT_PACKINGS, Packing, Packings
from gruserve.sessions.record import Session


class Layout:
    """For a stream, which carries the model's own state.

    inputs: as the model takes them, and as a binary message has them. sent: as values have them, until they are scaled.
    raw_sizes: the sizes of binary message that have been seen to be right.
    shapes: a digest of the tensors that a session keeps as bytes, which two bundles of one version may not share.
    """

    window = 0
    min_frames = 0

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        signature = codec.signature
        stepped = self._stepped()
        names = [tensor.name for tensor in stepped]
        self.inputs = Packings(stepped)
        self.given = Packings([tensor for tensor in signature.inputs if tensor.name not in names])
        self.outputs = Packings(signature.outputs)
        self.state = Packings(signature.state).of(())
        self.zero_state = bytes(self.state.size)
        self.raw_sizes: dict[int, Packing] = {}
        self.batches = signature.batches
        self.rows_come_first = all(tensor.batch_axis == 0 for tensor in signature.outputs)
        self.shapes = _digest(self.given.tensors, stepped if self.window else signature.state, signature.outputs)
        raw = [msgspec.structs.replace(t, dtype="float64") if t.name in codec.scaled else t for t in stepped]
        self._scaled = codec.scaled.intersection(names)
        self.sent = Packings(raw) if self._scaled else self.inputs
        self._sent_sizes: dict[int, Packing] = {}
        self._pack_listed = step_packer(raw, {spec.name: spec for spec in codec.manifest.processing.inputs})
        self._batch_readers = [codec.reader("input", tensor, batched=True) for tensor in stepped]
        self._readers = {t.name: codec.reader("input", t, batched=False) for t in [*stepped, *self.given.tensors]}

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_of, (self.codec, self.window)

    def require_fit(self, session: Session) -> None:
        if (session.version, session.window) != (self.codec.manifest.version, self.window):
            raise VersionMismatch("the session was replaced by one of another model while this request was read")
        if session.shapes not in (0, self.shapes):
            problem = f"the session is from a bundle of version {session.version} with other tensors, or another order"
            raise VersionMismatch(f"{problem}; serve that bundle again, or delete the session and create a new one")
        session.shapes = self.shapes

    def read_start(self, inputs: Any, state: Any = None) -> tuple[bytes, bytes]:
        """The inputs that are given once, and the first state."""
        hint = "; inputs with a time axis come with each step, and the others at creation"
        given = self._read(self.codec.by_name("input", self.given.tensors, inputs, hint))
        given |= {name: self.codec.scale(name, given[name]) for name in self.codec.scaled.intersection(given)}
        packing, data = self.given.pack(self.codec.check_lengths(given, whole=False))
        return packing.tag + data, self.zero_state if state is None else self.read_state(state)

    def read(self, inputs: Any, session: Session) -> tuple[Packing, bytes]:
        """A step's inputs: a binary message, values, or a function that reads them given this layout and the session.

        Values may be left unchecked, and are never scaled: `prepare` does both for a whole batch.
        """
        if type(inputs) is bytes:
            packing = self.raw_sizes.get(len(inputs))
            return self._read_raw(inputs) if packing is None else (packing, inputs)
        data = self._pack_listed(inputs)
        if (packing := self._sent_sizes.get(len(data))) is not None:
            return packing, data
        read: tuple[Packing, bytes] = inputs(self, session) if callable(inputs) else self.read_values(inputs)
        return read

    def read_arrays(self, arrays: Mapping[str, Array]) -> tuple[Packing, bytes]:
        """As `read_values`, but arrays that are just what a binary message would hold are taken for one."""
        packing = self.raw_sizes.get(sum([array.nbytes for array in arrays.values()]))
        if packing is None or [(name, x.dtype, x.shape) for name, x in arrays.items()] != packing.fields:
            return self.read_values(arrays)
        return packing, b"".join([array.tobytes() for array in arrays.values()])

    def read_values(self, inputs: Any) -> tuple[Packing, bytes]:
        hint = "; inputs without a time axis come once, at creation" if self.given.tensors else ""
        values = self.codec.with_frames(self.codec.by_name("input", self.inputs.tensors, inputs, hint), batched=False)
        packing, data = self.sent.pack(self._read(values))
        self._check_lengths(packing)
        if packing.lengths == (packing.frames,) * len(packing.tensors) and self.codec.looked_up.isdisjoint(values):
            for sizes, alike in (self._sent_sizes, packing), (self.raw_sizes, self.inputs.of(packing.lengths)):
                if len(sizes) >= MAX_KEPT_PACKINGS:
                    sizes.clear()
                sizes[alike.size] = alike
        return packing, data

    def prepare(self, packing: Packing, rows: Sequence[bytes]) -> tuple[Packing, Sequence[bytes], dict[str, Array]]:
        """Checks and scales steps that have been read. Gives them as the model takes them: each alone, and stacked."""
        feeds = packing.stack(rows)
        # A lone step's fault is told as its sender sees it, without a batch axis.
        checked = feeds if len(rows) > 1 else packing.unpack(rows[0])
        for reader in self._batch_readers:
            reader.check_values(checked[reader.tensor.name])
        if not self._scaled:
            return packing, rows, feeds
        feeds |= {name: self.codec.scale(name, feeds[name]) for name in self._scaled}
        packing = self.inputs.of(packing.lengths)
        return packing, packing.unstack(feeds, len(rows)), feeds

    def reply_values(self, packing: Packing) -> int:
        return self.codec.reply_values(1, packing.most_frames)

    def read_state(self, values: Any) -> bytes:
        return b"".join(array.tobytes() for array in self.codec.read_state(values, batched=False).values())

    def show_state(self, state: bytes) -> dict[str, Array]:
        return self.state.unpack(state)

    def _read_raw(self, data: bytes) -> tuple[Packing, bytes]:
        names = [tensor.name for tensor in self.inputs.tensors]
        if self.inputs.free_axes != len(names):
            raise BadInput(f"the size of a binary message can't tell the shapes of {names}; send this step as JSON")
        frame_size = self.inputs.of((1,) * len(names)).size
        frames, rest = divmod(len(data), frame_size)
        if rest or not frames:
            problem = f"must hold one or more whole frames of {frame_size} bytes, but has {len(data)} bytes"
            raise BadInput(f"a binary message for input {', '.join(map(repr, names))} {problem}")
        return self.read_values(self.inputs.of((frames,) * len(names)).unpack(data))

    def _read(self, values: Mapping[str, Any]) -> dict[str, Array]:
        return {name: self.codec.read_unbatched(self._readers[name], value) for name, value in values.items()}

    def _stepped(self) -> list[Tensor]:
        self.codec.require_streaming(f"send whole sequences to /predict{_window_advice(self.codec)}")
        stepped = [tensor for tensor in self.codec.signature.inputs if tensor.time_axis is not None]
        if not stepped:
            raise NotStreamable("no input of the model has a time axis; use /predict")
        return stepped

    def _check_lengths(self, packing: Packing) -> None:
        self.codec.check_size(1, packing.most_frames)
        if len(packing.tensors) > 1:
            self.codec.check_clocks(self._lengths(packing))

    def _lengths(self, packing: Packing) -> dict[Tensor, int]:
        found = zip(packing.tensors, packing.shapes, self.inputs.frames_axes, strict=True)
        return {tensor: shape[axis or 0] for tensor, shape, axis in found}


class WindowLayout(Layout):
    """For a session that runs its last frames from a zero state. Its state is those frames, packed like a step."""

    def __init__(self, codec: Codec, window: int) -> None:
        self.window = window
        super().__init__(codec)
        self.zero_state = b""
        inputs = codec.signature.inputs
        fixed = any(tensor.time_axis is None and tensor.frame_axis is not None for tensor in inputs)
        self.min_frames = window if fixed else max(tensor.min_frames for tensor in inputs)
        if self.inputs.free_axes != len(self.inputs.tensors):
            raise NotStreamable("the model's frames may differ in size, so they can't fill a window; use /predict")
        if window < self.min_frames:
            raise BadInput(f"window is {window}, but the model needs at least {self.min_frames} frames")
        if window > max(codec.limits.window, codec.manifest.processing.window or 0):
            raise TooLarge(f"window is {window}, more than the limit of {codec.limits.window} frames")
        codec.check_size(1, window)
        self._frame_size = self._packing(1).size
        self._with_gaps = {tensor.name for tensor in with_gaps(codec.manifest)}
        self._appends = self.inputs.frames_axes == [0] and not self._with_gaps

    def require_fit(self, session: Session) -> None:
        """An earlier conversion of this version may have given the outputs' frames as `any`, or as a fixed count."""
        if session.shapes != self.shapes and session.version == self.codec.manifest.version:
            outputs, frames = self.outputs.tensors, self.window
            unnamed = [_with_frames(t, "any") if t.pace else t for t in outputs]
            counted = [_with_frames(t, t.pace.total(frames) if t.pace else frames) for t in outputs]
            if session.shapes == _digest(self.given.tensors, self.inputs.tensors, unnamed):
                session.shapes = self.shapes
            elif session.shapes == _digest(self.given.tensors, self.inputs.tensors, counted):
                # Its past replies were packed without their lengths.
                session.shapes, session.replies, session.older_replies = self.shapes, b"", b""
        super().require_fit(session)

    def reply_values(self, packing: Packing) -> int:
        return self.codec.reply_values(1, self.window)

    def slide(self, state: bytes, packing: Packing, data: bytes) -> tuple[Packing, bytes]:
        """The window after a step."""
        if self._appends and not len(state) % self._frame_size:
            held = (state + data)[-self.window * self._frame_size :]
            return self._packing(len(held) // self._frame_size), held
        old, new = self.show_state(state), packing.unpack(data)
        arrays = {}
        for name, axis in zip(old, self.inputs.frames_axes, strict=True):
            joined = np.concatenate([old[name], new[name]], axis)
            if name in self._with_gaps:
                joined = filled(name, joined, axis or 0, None)
            arrays[name] = joined[(*[slice(None)] * (axis or 0), slice(-self.window, None))]
        return self.inputs.pack(arrays)

    def read_state(self, values: Any) -> bytes:
        values = self.codec.by_name("state", self.inputs.tensors, values)
        if all(_is_like(values[name], empty) for name, empty in self.show_state(b"").items()):
            return b""
        arrays = {t.name: TensorReader("state", t, batched=False).read(values[t.name]) for t in self.inputs.tensors}
        packing, data = self.inputs.pack(arrays)
        self._check_lengths(packing)
        if packing.frames > self.window:
            raise BadInput(f"the state holds {packing.frames} frames, more than the window of {self.window}")
        return data

    def show_state(self, state: bytes) -> dict[str, Array]:
        return self._packing(len(state) // self._frame_size).unpack(state)

    def _packing(self, frames: int) -> Packing:
        return self.inputs.of((frames,) * self.inputs.free_axes)

    def _stepped(self) -> list[Tensor]:
        stepped = []
        for tensor in self.codec.signature.inputs:
            if (axis := frame_axis(tensor)) is None:
                continue
            if tensor.shape[axis] not in ("time", self.window):
                problem = (
                    f"window is {self.window}, but input {tensor.name!r} takes exactly {tensor.shape[axis]} frames"
                )
                raise BadInput(problem, tensor=tensor.name)
            shape = (*tensor.shape[:axis], "time", *tensor.shape[axis + 1 :])
            stepped.append(msgspec.structs.replace(tensor, shape=shape))
        if not stepped:
            raise NotStreamable("no input of the model has an axis of frames to fill a window; use /predict")
        return stepped

    def _check_lengths(self, packing: Packing) -> None:
        self.codec.check_size(1, packing.most_frames)
        if len(packing.tensors) > 1 and len(set((lengths := self._lengths(packing)).values())) > 1:
            found = {tensor.name: length for tensor, length in lengths.items()}
            raise BadInput(f"the inputs of a window session must be equally long, but their frames are {found}")


def _digest(*kept: Sequence[Tensor]) -> int:
    described = [[(t.name, t.dtype, without_batch(t)) for t in tensors] for tensors in kept]
    return xxh32_intdigest(msgspec.json.encode(described)) or 1


def _with_frames(tensor: Tensor, frames: Axis) -> Tensor:
    return msgspec.structs.replace(tensor, shape=tuple(frames if axis == "time" else axis for axis in tensor.shape))


def _window_advice(codec: Codec) -> str:
    """Nothing, unless such a session would open."""
    if codec.signature.streams:
        return ""
    inputs = codec.signature.inputs
    fixed = [t.shape[t.frame_axis] for t in inputs if t.time_axis is None and t.frame_axis is not None]
    shortest = max(tensor.min_frames for tensor in inputs)
    try:
        WindowLayout(codec, int(fixed[0]) if fixed else shortest)
    except GruserveError:
        return ""
    size = fixed[0] if fixed else f"N, at least {shortest}" if shortest > 1 else "N"
    return f', or open a session with "window": {size}'


def _is_like(value: Any, empty: Array) -> bool:
    if isinstance(value, np.ndarray) and not value.size:
        value = value.tolist()
    return isinstance(value, list) and value == empty.tolist()


def layout_of(codec: Codec, window: int) -> Layout:
    return WindowLayout(codec, window) if window else Layout(codec)
