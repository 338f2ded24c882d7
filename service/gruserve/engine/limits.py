"""How much callers may ask for."""

from dataclasses import dataclass

MAX_NESTING = 32


@dataclass(frozen=True)
class Limits:
    """frames: over all rows together. output_values: the numbers in one reply.

    queue: the steps that may wait, and likewise the predictions. replay_window: the replies kept for retries.
    generated: the frames that one row may generate.
    """

    rows: int = 16_384
    frames: int = 1_000_000
    output_values: int = 2**26
    window: int = 10_000
    queue: int = 32_768
    replay_window: int = 16
    generated: int = 10_000
