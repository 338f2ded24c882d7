"""Checks that the parts of a manifest fit each other. Its probes vouch only for the graph."""

from gruserve.bundle import Manifest, Signature, Tensor
from gruserve.bundle.axes import feature_count
from gruserve.bundle.processing import InputProcessing, OutputProcessing


def check_manifest(manifest: Manifest) -> None:
    signature, processing = manifest.signature, manifest.processing
    for names in signature.takes, signature.gives:
        _require(len(set(names)) == len(names), "names a tensor twice")
    _require(bool(signature.inputs and signature.outputs), "lacks inputs or outputs")
    _require(signature.streams or not signature.state, "gives state to a model that does not stream")
    for tensor in signature.inputs + signature.outputs:
        _check_tensor(tensor, signature)
    for tensor in signature.state:
        fixed = all(isinstance(axis, int) for axis in tensor.shape[1:])
        _require(tensor.batch_axis == 0 and fixed, f"gives state {tensor.name!r} a shape that no state has")
    for tensors, specs in (signature.inputs, processing.inputs), (signature.outputs, processing.outputs):
        by_name = {tensor.name: tensor for tensor in tensors}
        for spec in specs:
            _require(spec.name in by_name, f"describes {spec.name!r}, which the model does not have")
            _check_processing(by_name[spec.name], spec)


def _check_tensor(tensor: Tensor, signature: Signature) -> None:
    name, axis = tensor.name, tensor.frame_axis
    _require(tensor.shape.count("batch") <= 1, f"gives {name!r} several batch axes")
    on_frames = axis is None or (0 <= axis < len(tensor.shape) and axis != tensor.batch_axis)
    _require(on_frames, f"puts the frames of {name!r} on axis {axis}")
    may_be_added = sorted(axis for axis in (tensor.batch_axis, tensor.time_axis) if axis is not None)
    are_added = list(tensor.added_axes) == [axis for axis in may_be_added if axis in tensor.added_axes]
    _require(are_added, f"adds other axes to {name!r} than those of rows and frames")
    if tensor.pace is not None and signature.state:
        _require(tensor.pace.counter in [state.name for state in signature.state], f"lacks the counter of {name!r}")


def _check_processing(tensor: Tensor, spec: InputProcessing | OutputProcessing) -> None:
    name, count = tensor.name, feature_count(tensor)
    _require(len(spec.features) in (0, count), f"names {len(spec.features)} of the {count} features of {name!r}")
    if (scaler := spec.scaler) is not None:
        fits = {len(scaler.center), len(scaler.spread)} <= {1, count} and all(scaler.spread)
        fits &= len(scaler.stages) in (0, 1, count) and sorted(scaler.order) in ([], list(range(count)))
        _require(fits, f"has a scaler that does not fit {name!r}")
    if isinstance(spec, OutputProcessing):
        _require(len(spec.labels) in (0, max(2, count)), f"has {len(spec.labels)} labels for {name!r}")
    elif spec.tokenizer is not None:
        _require(spec.tokenizer.char_level or bool(spec.tokenizer.split), f"splits the text of {name!r} at nothing")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(f"its manifest {problem}")
