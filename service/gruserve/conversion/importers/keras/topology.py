"""Turns the architecture that any Keras wrote into a Network, still without weights."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from typing import Any

from gruserve.conversion.graph.saved import Network, Ref, SavedCall, SavedInput, SavedLayer, every_layer
from gruserve.conversion.importers.keras.documents import Unreadable
from gruserve.conversion.importers.keras.stock import MODELS, OP_LAYERS, is_stock
from gruserve.conversion.importers.keras.values import Link, leaves, plain_config, read_ends, read_node, substitute
from gruserve.errors import Refusal

MAX_LAYERS = 10_000
MAX_NESTING = 16
_KERAS_PACKAGES = ("keras", "tf_keras", "keras_core", "tensorflow")

Entry = dict[str, Any]
Node = tuple[str, int]


def is_subclassed(entry: Entry) -> bool:
    """Whether the model is a class of the user's, whose graph lives in code."""
    config = entry["config"]
    has_layers = isinstance(config, list) or "layers" in config
    return not (has_layers and entry["class_name"] in MODELS and not _is_custom(entry))


def read_network(entry: Entry) -> Network:
    network = _network(entry, MAX_NESTING)
    if len(every_layer(network.layers)) > MAX_LAYERS:
        raise Unreadable(f"has more layers than the limit of {MAX_LAYERS:,}")
    _fill_in_dim_ordering(every_layer(network.layers))
    return network


def _fill_in_dim_ordering(layers: list[SavedLayer]) -> None:
    """Keras 1 saves none for padding and cropping. They took the machine's default, as the other layers show it."""
    if {layer.config.get("dim_ordering") for layer in layers} - {None} == {"th"}:
        for layer in layers:
            if layer.class_name in ("ZeroPadding2D", "Cropping2D"):
                layer.config.setdefault("dim_ordering", "th")


def read_layer(entry: Entry, depth: int = MAX_NESTING) -> SavedLayer:
    if depth < 0:
        raise Unreadable(f"nests models and wrappers deeper than the limit of {MAX_NESTING}")
    class_name, raw = entry["class_name"], entry["config"]
    if not isinstance(class_name, str):
        raise Unreadable("has a layer without a class name")
    if class_name in MODELS and not is_subclassed(entry):
        config = {} if isinstance(raw, list) else {key: raw[key] for key in ("name", "trainable") if key in raw}
        name = str(entry.get("name") or config.get("name") or "sequential")
        return SavedLayer(class_name, name, config, network=_network(entry, depth - 1), entry=entry)
    name = str(entry.get("name") or raw.get("name") or class_name.lower())
    layer = SavedLayer(class_name, name, plain_config(raw), operation=_is_operation(entry), entry=entry)
    layer.custom = _is_custom(entry) or class_name in MODELS
    if not layer.custom:
        layer.inner = [read_layer(inner, depth - 1) for inner in _inner_entries(class_name, raw)]
    return layer


def unique_names(wanted: list[str], taken: set[str]) -> list[str]:
    """Numbers a repeated name as Keras does, without taking a name that another one wants."""
    taken, names = set(taken), []
    for name in wanted:
        candidate, number = name, 0
        while candidate in taken or (number and candidate in wanted):
            number += 1
            candidate = f"{name}_{number}"
        taken.add(candidate)
        names.append(candidate)
    return names


def _is_operation(entry: Entry) -> bool:
    if "module" in entry:
        return ".ops" in (entry["module"] or "") or ".activations.activations" in (entry["module"] or "")
    nodes = entry.get("inbound_nodes")
    is_keras_3 = bool(nodes) and isinstance(nodes, list) and isinstance(nodes[0], dict) and "args" in nodes[0]
    return is_keras_3 and "trainable" not in entry["config"]


def _is_custom(entry: Entry) -> bool:
    if "module" in entry:
        is_registered = ">" in (entry.get("registered_name") or "")
        return is_registered or (entry["module"] or "").partition(".")[0] not in _KERAS_PACKAGES
    return not (is_stock(entry["class_name"], entry["config"]) or _is_operation(entry))


def _inner_entries(class_name: str, config: Entry) -> list[Entry]:
    match class_name:
        case "Bidirectional":
            forward = config["layer"]
            flipped = forward["config"] | {"go_backwards": not forward["config"].get("go_backwards", False)}
            return [forward, config.get("backward_layer") or forward | {"config": flipped}]
        case "TimeDistributed":
            return [config["layer"]]
        case "RNN":
            return [config["cell"]]
        case "StackedRNNCells":
            return list(config["cells"])
    return []


def _network(entry: Entry, depth: int) -> Network:
    config = entry["config"]
    entries = config if isinstance(config, list) else config["layers"]
    if len(entries) > MAX_LAYERS:
        raise Unreadable(f"has more layers than the limit of {MAX_LAYERS:,}")
    if not entries:
        raise Unreadable("describes a model without layers")
    if "input_layers" in config:
        return _functional(config, depth)
    network = Network([], [], {})
    last = _extend_chain(network, entry, depth)
    name = network.inputs[0].name if last.call is None else network.calls[last.call].layer.name
    network.outputs[unique_names([name], {item.name for item in network.inputs})[0]] = last
    return network


def _extend_chain(network: Network, entry: Entry, depth: int) -> Ref:
    """Adds a Sequential model's layers, and gives its output. In Keras 1 it may start by merging other models."""
    config = entry["config"]
    entries = config if isinstance(config, list) else config["layers"]
    layers = [read_layer(item, depth) for item in entries]
    current: Any
    if layers[0].class_name == "Merge" and "layers" in layers[0].config:
        current = [_branch(network, branch, depth - 1) for branch in entries[0]["config"]["layers"]]
        del layers[0].config["layers"]
    else:
        network.inputs.append(_chain_input(entry, layers[0]))
        current = Ref(None, len(network.inputs) - 1)
    for layer in layers:
        if layer.class_name != "InputLayer":
            network.layers.append(layer)
            network.calls.append(SavedCall(layer, (current,)))
            current = Ref(len(network.calls) - 1)
    output: Ref = current
    return output


def _branch(network: Network, entry: Entry, depth: int) -> Ref:
    if depth < 0 or entry["class_name"] != "Sequential":
        raise Unreadable("starts a Sequential model by merging something other than Sequential models")
    return _extend_chain(network, entry, depth)


def _chain_input(entry: Entry, first: SavedLayer) -> SavedInput:
    declared = _input(first) if first.network is None else first.network.inputs[0]
    name = first.name if first.class_name == "InputLayer" else f"{first.name}_input"
    config = entry["config"] if isinstance(entry["config"], dict) else {}
    shapes = [
        declared.shape,
        config.get("build_input_shape"),
        (entry.get("build_config") or {}).get("input_shape"),
        (first.entry.get("build_config") or {}).get("input_shape"),
        *(_input(inner).shape for inner in first.inner if first.class_name == "Bidirectional"),
    ]
    return SavedInput(name, _shape(next((shape for shape in shapes if shape), None)), declared.dtype)


def _input(layer: SavedLayer) -> SavedInput:
    config = layer.config
    if config.get("sparse") and layer.class_name == "InputLayer":
        raise Refusal(f"the input {layer.name!r} is sparse; save the model with a dense or a ragged input")
    dtype = config.get("input_dtype") or config.get("dtype") or "float32"
    dtype = dtype["config"]["name"] if isinstance(dtype, dict) else str(dtype)
    if layer.class_name == "TextVectorization" or (layer.class_name == "StringLookup" and not config.get("invert")):
        dtype = "string"
    shape = config.get("batch_input_shape") or config.get("batch_shape")
    return SavedInput(layer.name, _shape(shape), "float32" if dtype.startswith("mixed_") else dtype)


def _shape(shape: Any) -> tuple[int | None, ...] | None:
    if shape is None:
        return None
    sizes = tuple(plain_config(shape))
    if not all(size is None or (isinstance(size, int | float) and size >= 0 and size == int(size)) for size in sizes):
        raise Unreadable(f"gives an input the impossible shape {str(shape)[:80]}")
    return tuple(None if size is None else int(size) for size in sizes)


def _functional(config: Entry, depth: int) -> Network:
    layers = {layer.name: layer for layer in (read_layer(entry, depth) for entry in config["layers"])}
    if len(layers) != len(config["layers"]):
        raise Unreadable("gives two layers the same name")
    arguments = {
        (name, number): read_node(node, layers, layer.class_name in OP_LAYERS)
        for name, layer in layers.items()
        for number, node in enumerate(layer.entry.get("inbound_nodes") or [])
    }
    inputs, outputs = read_ends(config["input_layers"]), read_ends(config["output_layers"])
    if not inputs or not outputs:
        raise Unreadable("describes a model without inputs or outputs")
    inner_links = [leaf for leaf in leaves(list(arguments.values())) if isinstance(leaf, Link)]
    inner_nodes, output_nodes = _number_nodes(layers, inner_links, [link for _, link in outputs])
    sources = {
        node: [inner_nodes[leaf] for leaf in leaves(call) if isinstance(leaf, Link)] for node, call in arguments.items()
    }
    starts = {(link.layer, 0): position for position, (_, link) in enumerate(inputs)}
    order = _running_order(sources, list(output_nodes.values()), starts)
    positions = {node: position for position, node in enumerate(order)}

    def ref(node: Node, index: int) -> Ref:
        return Ref(None, starts[node]) if node in starts else Ref(positions[node], index)

    calls = []
    for node in order:
        args, kwargs = substitute(arguments[node], lambda link: ref(inner_nodes[link], link.index), Link)
        calls.append(_call(layers[node[0]], args, kwargs))
    declared = [(key or link.layer, _input(layers[link.layer])) for key, link in inputs]
    names = unique_names([key or link.layer for key, link in outputs], {name for name, _ in declared})
    return Network(
        [SavedInput(name, item.shape, item.dtype) for name, item in declared],
        calls,
        {name: ref(output_nodes[link], link.index) for name, (_, link) in zip(names, outputs, strict=True)},
        [layer for layer in layers.values() if layer.class_name != "InputLayer"],
    )


def _call(layer: SavedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SavedCall:
    if not args and kwargs:
        first = next((key for key in ("inputs", "sequences", "x") if key in kwargs), None)
        args = () if first is None or layer.operation else (kwargs.pop(first),)
    if layer.network is not None:
        tensors = leaves(args[0])
        args = (tensors[0] if len(tensors) == 1 else tensors, *args[1:])
    return SavedCall(layer, args, kwargs)


def _number_nodes(
    layers: dict[str, SavedLayer], inner: list[Link], outputs: list[Link]
) -> tuple[dict[Link, Node], dict[Link, Node]]:
    """Which of a layer's listed uses each link means.

    Keras 2 may count a nested model's uses from 1. Keras 3 does so in the outputs alone, and before 3.4 also
    counted uses in other models. Every listed use is linked to, so the rank of a number settles it.
    """
    numbers: defaultdict[str, set[int]] = defaultdict(set)

    def number(link: Link, is_output: bool) -> int:
        if link.layer not in layers:
            raise Unreadable(f"refers to a layer {link.layer!r} that it doesn't describe")
        entry = layers[link.layer].entry
        is_keras_3 = any(isinstance(node, dict) and "args" in node for node in entry.get("inbound_nodes") or [])
        return link.node - (is_output and is_keras_3 and "input_layers" in entry["config"])

    for links, is_output in ((inner, False), (outputs, True)):
        for link in links:
            numbers[link.layer].add(number(link, is_output))

    def node(link: Link, is_output: bool) -> Node:
        uses = len(layers[link.layer].entry.get("inbound_nodes") or [])
        seen, wanted = sorted(numbers[link.layer]), number(link, is_output)
        if link.index < 0 or (uses > 1 and len(seen) != uses):
            raise Unreadable(f"doesn't say clearly which use of layer {link.layer!r} feeds which layer")
        return link.layer, seen.index(wanted) if uses > 1 else 0

    return {link: node(link, False) for link in inner}, {link: node(link, True) for link in outputs}


def _running_order(sources: dict[Node, list[Node]], outputs: list[Node], starts: dict[Node, int]) -> list[Node]:
    """The calls that the outputs need. Those that only feed a loss or a metric are left out."""
    needed: set[Node] = set()
    waiting = list(outputs)
    while waiting:
        node = waiting.pop()
        if node not in needed and node not in starts:
            if node not in sources:
                raise Unreadable(f"uses layer {node[0]!r}, which is not connected to the model's inputs")
            needed.add(node)
            waiting.extend(sources[node])
    try:
        order = TopologicalSorter({node: before for node, before in sources.items() if node in needed}).static_order()
        return [node for node in order if node in needed]
    except CycleError as error:
        raise Unreadable(f"connects layer {error.args[1][0][0]!r} to itself") from error
