"""Stateful models that take one frame a call, and so may flatten or reshape their time axis away.

Called once for each frame, such a model gives what it would give with only the last frame kept at that place.
"""

from gruserve.conversion.graph.core import Graph, Value
from gruserve.conversion.graph.saved import Network, every_layer
from gruserve.conversion.graph.shapes import InputAxis, Length
from gruserve.conversion.ops.recurrent.op import Recurrent
from gruserve.conversion.ops.reshaping import expand_dims
from gruserve.conversion.ops.slicing import index


def carries_all_state(network: Network) -> bool:
    flags = [layer.config["stateful"] for layer in every_layer(network.layers) if "stateful" in layer.config]
    return bool(flags) and all(flags)


def last_frame(x: Value, sources: list[InputAxis]) -> Value:
    for axis, dim in enumerate(x.shape):
        if isinstance(dim, Length) and dim.is_whole and dim.habit == 1 and dim.sources[0] in sources:
            return expand_dims(index(x, axis, -1), axis)
    return x


def needs_earlier_frames(graph: Graph, last_frames: set[Value]) -> bool:
    """Whether anything recurs over, or makes frames from, what was cut down to its last frame."""
    cut = set(last_frames)
    for node in graph.nodes:
        if cut.intersection(node.operands):
            cut.update(node.outputs)
            if isinstance(node.op, Recurrent) or any(value.type.time_axes for value in node.outputs):
                return True
    return False
