"""One ONNX node on its way to TensorFlow, and the table of operators that can go."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

Value: TypeAlias = Any


@dataclass(frozen=True)
class Node:
    """An absent optional input is None."""

    inputs: list[Value]
    settings: dict[str, Any]
    opset: int
    output_count: int

    def __getitem__(self, index: int) -> Value:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def rank(self) -> int:
        if self[0].shape.rank is None:
            raise ValueError("the rank of its input is known only when it runs")
        return int(self[0].shape.rank)

    def get(self, setting: str, default: Any = None) -> Any:
        return self.settings.get(setting, default)

    def axis(self, default: int) -> int:
        return int(self.get("axis", default) % self.rank)

    def number(self, value: float) -> Value:
        return tf.constant(value, self[0].dtype)

    def either(self, setting: str, index: int) -> Any:
        """What is an attribute in older opsets, and an input in newer ones."""
        return self.get(setting, self[index])

    def constants(self, setting: str, index: int) -> list[int]:
        given = self.either(setting, index)
        if not tf.is_tensor(given):
            return list(given or [])
        if (value := tf.get_static_value(given)) is None:
            raise ValueError(f"its {setting} are known only when it runs")
        return list(value.ravel().tolist())


Operator = Callable[[Node], Any]


def shape_of(value: Value) -> Value:
    return tf.shape(value, out_type=tf.int64)


def move_axis(value: Value, source: int, destination: int) -> Value:
    if source == destination:
        return value
    order = list(range(value.shape.rank))
    order.insert(destination % len(order), order.pop(source))
    return tf.transpose(value, order)
