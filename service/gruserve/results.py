"""What a model gives back, in process or through the client."""

from dataclasses import dataclass
from typing import Any

from gruserve.bundle import Array


@dataclass(frozen=True)
class State:
    """All that a stream carries. It is valid only for the `version` of the model that made it."""

    version: str
    tensors: dict[str, Array]


class Result(dict[str, Any]):
    """The outputs by name, in the model's order. Each is an array, or a list of them where rows differ in length.

    labels: for each output with class labels, a string or nested lists of strings.
    step: the number of the step that gave this, on a stream.
    state: the state after a prediction, if it was asked for.
    generated, text: the new frames of `generate`, and what they spell if the model has a vocabulary or a tokenizer.
    top: for each output that `top` has moved here, its "indices", its "scores", and any "labels".
    """

    def __init__(
        self,
        outputs: dict[str, Any],
        *,
        version: str,
        labels: dict[str, Any] | None = None,
        step: int | None = None,
        state: State | None = None,
        generated: Any = None,
        text: Any = None,
        top: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(outputs)
        self.version = version
        self.labels = labels or {}
        self.step = step
        self.state = state
        self.generated = generated
        self.text = text
        self.top = top or {}

    @property
    def output(self) -> Any:
        """The output of a model that has only one."""
        return _only(self, "outputs")

    @property
    def label(self) -> Any:
        """The label of a model that has only one output with labels."""
        return _only(self.labels, "outputs with labels")


def _only(values: dict[str, Any], kind: str) -> Any:
    if len(values) != 1:
        raise ValueError(f"the model has {len(values)} {kind}, not one: {list(values)}; choose by name")
    return next(iter(values.values()))
