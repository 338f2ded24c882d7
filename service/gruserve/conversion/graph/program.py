"""A model in the form that a bundle stores, whether lowered from our graph or kept from a foreign one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gruserve.bundle import Array, Layer, Signature
from gruserve.bundle.laws import Predict


@dataclass(frozen=True)
class Program:
    """`write` puts the graph files into a folder. `digest` is the hex SHA-256 of what decides the answers.

    draw(rows, frames): seeded inputs that the graph accepts, where the signature doesn't tell which those are.
    """

    signature: Signature
    layers: tuple[Layer, ...]
    digest: str
    weight_count: int
    write: Callable[[Path], None]
    runtime: Literal["onnx", "savedmodel"] = "onnx"
    draw: Callable[[int, int], list[Array]] | None = None
    lookup_weight_count: int = 0


@dataclass(frozen=True)
class Reference:
    """An independent way to get a model's outputs from its inputs, both in the signature's order.

    rows, frames: the only sizes that it accepts, if it is fixed to some.
    tolerance: how closely it can agree, if it computes with less precision than we do.
    """

    name: str
    run: Predict
    rows: int | None = None
    frames: int | None = None
    tolerance: float | None = None
