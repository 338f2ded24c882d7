"""The stored form of a model's surroundings, as it stands in a manifest."""

from msgspec import Struct


class Surroundings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    window: int | None = None
