import json
from dataclasses import MISSING, dataclass, fields
from enum import StrEnum

import numpy as np
import pytest

from gruserve.conversion.graph.core import Digested, Graph, Op, StreamingOp, Value
from gruserve.conversion.graph.digest import digest
from gruserve.conversion.graph.shapes import BATCH, TensorType
from gruserve.conversion.ops import register_readers
from gruserve.conversion.ops.dense import Dense
from gruserve.conversion.ops.elementwise import Elementwise
from tests.support.paths import ROOT

RELEASED = json.loads((ROOT / "tests/system/release/stored/digested.json").read_text())


def subclasses(base):
    return [found for each in base.__subclasses__() for found in (each, *subclasses(each))]


@pytest.fixture(scope="module")
def classes():
    register_readers()
    ours = [each for each in subclasses(Digested) if each.__module__.startswith("gruserve.")]
    return [each for each in ours if each is not Op and not issubclass(each, StreamingOp)]


def digest_of(op):
    x = Value(TensorType("float32", (BATCH, 2)))
    return digest(Graph({"x": x}, {"y": op(x)}))


def test_every_op_has_a_digest_name_of_its_own(classes):
    assert [each for each in classes if not each.digest_name] == []
    assert len({each.digest_name for each in classes}) == len(classes)


def test_released_ops_keep_their_digest_names_and_fields_and_gain_only_fields_with_defaults(classes):
    by_name = {each.digest_name: each for each in classes}
    for name, released in RELEASED.items():
        digested = [field for field in fields(by_name[name]) if field.compare]
        found = [field.name if field.default is MISSING else f"{field.name}={field.default!r}" for field in digested]
        assert [field for field in found if field in released or "=" not in field] == released


def test_the_name_of_an_ops_class_is_no_part_of_a_digest():
    class Renamed(Dense, digest_name="Dense"):
        pass

    kernel = np.eye(2, dtype=np.float32)
    assert digest_of(Renamed(kernel)) == digest_of(Dense(kernel))


class Unnamed(Elementwise):
    pass


@dataclass(frozen=True)
class Setting:
    size: int


class Choice(StrEnum):
    ABS = "abs"


@pytest.mark.parametrize("op", [Unnamed("abs"), Elementwise(Setting(1)), Elementwise(Choice.ABS)])
def test_what_only_its_class_names_is_not_digested(op):
    with pytest.raises(TypeError, match="digest_name"):
        digest_of(op)
