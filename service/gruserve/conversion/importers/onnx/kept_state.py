"""Gives a time axis to a graph that takes one frame a call, and keeps its state in variables."""

from collections.abc import Callable
from dataclasses import replace

from gruserve.conversion.graph.program import Program
from gruserve.conversion.importers.request import Imported, Request
from gruserve.conversion.importers.state_pairs import takes_one_frame
from gruserve.errors import Refusal

# The names of the states, and what imports the model with an input NAME and an output NAME_out for each.
Exposed = tuple[list[str], Callable[[Request], Imported]]


def with_kept_state(request: Request, plain: Imported, expose: Callable[[], Exposed]) -> Imported:
    """plain: the model with its state at the start in every call."""
    program = plain.model
    assert isinstance(program, Program)
    if request.state_pairs:
        is_in_calls = any(tensor.added_axes for tensor in program.signature.inputs + program.signature.outputs)
    else:
        is_in_calls = takes_one_frame(program.signature)
    if not is_in_calls:
        return plain
    try:
        names, import_exposed = expose()
        if not names:
            return plain
        pairs = (*request.state_pairs, *((name, f"{name}_out") for name in names))
        imported = import_exposed(replace(request, state_pairs=pairs, keeps_replies=not request.state_pairs))
    except Refusal as refusal:
        note = f"any state that it keeps between calls can't be carried, so every call starts afresh: {refusal}"
        return replace(plain, warnings=(*plain.warnings, note))
    assert isinstance(imported.model, Program)
    # A time axis changes no answer, and so no version. Carrying more state beside the user's own does.
    return imported if request.state_pairs else replace(imported, model=replace(imported.model, digest=program.digest))
