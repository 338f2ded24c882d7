import msgspec
import pytest

from gruserve.bundle import Signature, Tensor, open_bundle
from gruserve.engine.codec import Codec
from gruserve.engine.limits import Limits
from gruserve.errors import NotStreamable, VersionMismatch
from gruserve.sessions.layout import layout_of
from gruserve.sessions.record import Session


def codec_of(zoo, name, signature=None):
    manifest = open_bundle(zoo / name).manifest
    return Codec(msgspec.structs.replace(manifest, signature=signature or manifest.signature), Limits())


@pytest.mark.parametrize(("name", "advice"), [("ahead", '"window": N, at least 2$'), ("fixed", '"window": 4$')])
def test_the_window_that_is_advised_is_one_that_the_model_takes(zoo, name, advice):
    with pytest.raises(NotStreamable, match=advice):
        layout_of(codec_of(zoo, name), 0)


@pytest.mark.parametrize("shape", [("batch", 3), ("batch", "time", "any")])
def test_no_window_is_advised_where_none_would_open(zoo, shape):
    signature = Signature((Tensor("x", "float32", shape),), (Tensor("y", "float32", ("batch", 3)),), (), "a reason")
    with pytest.raises(NotStreamable, match=r"/predict$"):
        layout_of(codec_of(zoo, "ahead", signature), 0)


@pytest.mark.parametrize(("frames", "replies"), [("any", b"past"), (3, b""), (4, None)])
def test_a_window_session_outlives_a_conversion_that_finds_the_time_axis_of_an_output(zoo, frames, replies):
    codec = codec_of(zoo, "strided")
    earlier = Signature(codec.signature.inputs, (Tensor("y", "float32", ("batch", frames, 3)),), (), "a reason")
    shapes = layout_of(codec_of(zoo, "strided", earlier), 7).shapes
    session = Session(b"", b"", "strided", codec.manifest.version, 7, b"", b"", 1, shapes=shapes, replies=b"past")
    if replies is None:
        with pytest.raises(VersionMismatch):
            layout_of(codec, 7).require_fit(session)
    else:
        layout_of(codec, 7).require_fit(session)
        assert session.replies == replies
