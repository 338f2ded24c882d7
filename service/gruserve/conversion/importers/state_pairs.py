"""The rules for a model that hands its state from call to call, whatever its source."""

from collections.abc import Sequence

from gruserve.bundle import Signature, Tensor
from gruserve.errors import Refusal

Pairs = Sequence[tuple[str, str]]


def check_names(inputs: Sequence[str], outputs: Sequence[str], pairs: Pairs) -> None:
    for side, known, names in zip(("input", "output"), (inputs, outputs), zip(*pairs, strict=True), strict=True):
        for name in names:
            if name not in known or names.count(name) > 1:
                raise Refusal(f"--state IN=OUT must name each {side} once, and {name!r} isn't; they are: {list(known)}")
        if len(names) == len(known):
            raise Refusal(f"--state names every {side}; leave out those that are not state")


def misfit(taken: Tensor, given: Tensor) -> Refusal:
    return Refusal(
        f"--state {taken.name}={given.name} pairs {taken.dtype} {list(taken.shape)} with "
        f"{given.dtype} {list(given.shape)}; a state keeps one type and one fixed shape"
    )


def axis_for_frames(shape: Sequence[object], holds_tokens: bool) -> int | None:
    """The axis of length 1 that calls can be lined up along. A last one is a feature, unless it is a lone token."""
    return next(
        (axis for axis, size in enumerate(shape) if size == 1 and (axis < len(shape) - 1 or holds_tokens)), None
    )


def takes_one_frame(signature: Signature) -> bool:
    """Whether no input holds a sequence, so that only calls in a row can make one."""
    lengths = [tensor.shape[tensor.frame_axis] for tensor in signature.inputs if tensor.frame_axis is not None]
    return set(lengths) <= {1} and all(tensor.time_axis is None for tensor in signature.inputs)


def likely_flags(inputs: Sequence[Tensor], outputs: Sequence[Tensor], known: Pairs = ()) -> str:
    """Pairs inputs and outputs of one fixed shape: first those `known`, then by their names, then the later ones."""

    def fit(taken: Tensor, given: Tensor) -> bool:
        is_fixed = not {"time", "any"} & set(taken.shape)
        return is_fixed and (taken.dtype, taken.shape) == (given.dtype, given.shape)

    def are_named_alike(taken: Tensor, given: Tensor) -> bool:
        return _stem(taken.name) == _stem(given.name) != ""

    fitting = [(taken, given) for taken in inputs for given in outputs if fit(taken, given)]
    candidates = [
        *known,
        *((taken.name, given.name) for taken, given in fitting if are_named_alike(taken, given)),
        *((taken.name, given.name) for taken, given in fitting if taken != inputs[0] and given != outputs[0]),
    ]
    pairs: dict[str, str] = {}
    for taken_name, given_name in candidates:
        if taken_name not in pairs and given_name not in pairs.values():
            pairs[taken_name] = given_name
    if len(pairs) in (len(inputs), len(outputs)):
        return ""
    return " ".join(f"--state {tensor.name}={pairs[tensor.name]}" for tensor in inputs if tensor.name in pairs)


def _stem(name: str) -> str:
    """`h_in`, `h_out` and `new_h` are all `h`."""
    ends = ("in", "out", "input", "output", "new", "next", "prev", "initial", "final")
    return "_".join(word for word in name.lower().split("_") if word not in ends)
