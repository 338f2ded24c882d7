"""What a `config.pbtxt` beside a model's numbered folders means here."""

import re
from pathlib import Path

from google.protobuf import text_format

from gruserve.protocols import message_type


def read_config(file: Path, text: str) -> tuple[dict[str, str], tuple[str, ...]]:
    """Its pairs of state, and a warning of whatever else would change answers in Triton. Raises ValueError."""
    # The library can't pass over an unknown list of messages that has no colon before it.
    text = re.sub(
        r"""("(?:\\.|[^"\\\n])*"|#.*)|(?<=\w)(?=\s*\[)""", lambda found: found[1] or ":", "\n".join(text.splitlines())
    )
    try:
        config = text_format.Parse(text, message_type("inference.ModelConfig")(), allow_unknown_field=True)
    except (text_format.Error, RecursionError) as error:
        raise ValueError(str(error)[:300]) from error
    sequences = config.sequence_batching
    found = {
        "reshape": any(tensor.HasField("reshape") for tensor in (*config.input, *config.output)),
        "label_filename (give labels in model.toml)": any(tensor.label_filename for tensor in config.output),
        "optional inputs": any(tensor.optional for tensor in config.input),
        "allow_ragged_batch": any(tensor.allow_ragged_batch for tensor in config.input),
        "control_input (callers must send those tensors)": sequences.control_input,
        "initial_state (state starts as zeros)": any(
            s.data_file for each in sequences.state for s in each.initial_state
        ),
        "iterative_sequence": sequences.iterative_sequence,
        "version_policy (the highest number is served)": config.version_policy.HasField("specific"),
        "execution_accelerators": config.optimization.HasField("execution_accelerators"),
        "ensemble_scheduling": config.HasField("ensemble_scheduling"),
        "batch_input and batch_output": config.batch_input or config.batch_output,
        "the python backend (its code is not run)": config.backend == "python",
        "default_model_filename": config.default_model_filename,
    }
    ignored = ", ".join(name for name, is_set in found.items() if is_set)
    warning = f"answers may differ from Triton's, since these parts of {file.name} are not applied: {ignored}"
    return {each.input_name: each.output_name for each in sequences.state}, (warning,) * bool(ignored)
