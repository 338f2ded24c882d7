"""A recurrent Keras layer taken apart: its initial state, and one step of its cell."""

import inspect
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gruserve.conversion.importers.keras.values import leaves
from gruserve.conversion.importers.tensorflow.user_objects import is_keras_3, keras_of


@dataclass(frozen=True)
class SteppedLayer:
    """live: a built RNN layer that has its weights."""

    live: Any

    def initial_state(self, frames: Any) -> list[Any]:
        """frames: [batch, time, ...]"""
        if is_keras_3(keras_of(self.live)):
            return leaves(self.live.get_initial_state(tf.shape(frames)[0]))
        swap = [1, 0, *range(2, len(frames.shape))]
        return leaves(self.live.get_initial_state(tf.transpose(frames, swap) if self.time_major else frames))

    @property
    def time_major(self) -> bool:
        return bool(getattr(self.live, "time_major", False))

    def step(self, frame: Any, state: list[Any], constants: list[Any]) -> tuple[Any, list[Any]]:
        """The output and the next state, for one frame of [batch, ...]."""
        cell = self.live.cell
        kwargs = {"constants": constants} if constants else {}
        if "training" in inspect.signature(cell.call).parameters:
            kwargs |= {"training": False}  # type: ignore[dict-item]
        output, following = cell(frame, self._nested(state), **kwargs)
        return output, leaves(following)

    def _nested(self, state: list[Any]) -> Any:
        """Stacked cells take one list of states for each cell."""
        sizes = self.live.cell.state_size
        if not hasattr(self.live.cell, "cells"):
            return state
        members = iter(state)
        if is_keras_3(keras_of(self.live)):
            counts = [len(size) if isinstance(size, list | tuple) else 1 for size in sizes]
            return [[next(members) for _ in range(count)] for count in counts]
        return tf.nest.pack_sequence_as(sizes, state)
