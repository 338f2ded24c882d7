"""Raw ids and strings, against the Keras that saved their lookup."""

import numpy as np
import pytest

import gruserve
from gruserve.cli import main
from gruserve.errors import BadInput, Refusal
from gruserve.processing.farmhash import fingerprint
from tests.conversion.importers.saving import randomise, save
from tests.support.running import assert_close
from tests.support.servers import serving

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore")]
TOKENS = {
    "IntegerLookup": [[220, -5, 2**40, 110, 0, 7, -8, -1, 2**40 + 1], [0, 9, 10, 11, 110, 110, 3, -5, 220]],
    "StringLookup": [
        ["b", "é", "c d", "a", "", "zz", "[UNK]", "A", "x" * 70],
        ["", "a", "q", "r", "s", "b", "b", "a", "é"],
    ],
}
MASKS = {"IntegerLookup": 0, "StringLookup": ""}


def model_of(keras, kind, learnt=False, **settings):
    known = TOKENS[kind][0][:4]
    lookup = getattr(keras.layers, kind)(vocabulary=None if learnt else known, name="ids", **settings)
    if learnt:
        lookup.adapt(np.array(known))
    x = keras.Input((None,), dtype="string" if kind == "StringLookup" else "int64")
    y = lookup(x)
    if "output_mode" not in settings:
        y = keras.layers.Embedding(lookup.vocabulary_size(), 3, mask_zero="mask_token" in settings)(y)
    model = keras.Model(x, keras.layers.GRU(3)(y) if len(y.shape) == 3 else y)
    for layer in model.layers[2:]:
        randomise(layer)
    return model


def served(model, folder, container="keras", **options):
    source = save(model, container, folder).source
    return gruserve.load(gruserve.convert_checkpoint(source, folder / "bundle", **options).folder)


def assert_answers_as(model, loaded, rows):
    import tensorflow as tf

    wanted = np.asarray(model(tf.constant(np.array(rows))))
    assert_close([loaded.predict(rows).output], [wanted])
    assert_close([loaded.predict([rows[0], rows[1][:2]]).output[0]], [wanted[0]])
    stream = loaded.stream()
    stream.step(rows[1][:2])
    assert_close([stream.step(rows[1][2:]).output], [wanted[1]])


@pytest.mark.parametrize("kind", TOKENS)
@pytest.mark.parametrize(("learnt", "buckets", "masked"), [(False, 1, False), (False, 3, True), (True, 2, True)])
def test_known_unknown_and_masked_tokens_get_the_ids_of_keras(keras, kind, learnt, buckets, masked, tmp_path):
    model = model_of(keras, kind, learnt, num_oov_indices=buckets, **({"mask_token": MASKS[kind]} if masked else {}))
    assert_answers_as(model, served(model, tmp_path), TOKENS[kind])


@pytest.mark.parametrize("kind", TOKENS)
@pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
def test_a_saved_model_holds_a_learnt_vocabulary_in_its_graph(keras, kind, tmp_path):
    model = model_of(keras, kind, learnt=True, num_oov_indices=2)
    assert_answers_as(model, served(model, tmp_path, "saved_model"), TOKENS[kind])


@pytest.mark.parametrize("kind", TOKENS)
@pytest.mark.parametrize("keras", ["keras"], indirect=True)
def test_one_hot_rows_have_no_place_for_the_mask_token(keras, kind, tmp_path):
    model = model_of(keras, kind, output_mode="one_hot", mask_token=MASKS[kind])
    assert_answers_as(model, served(model, tmp_path), TOKENS[kind])


@pytest.mark.parametrize("kind", TOKENS)
def test_without_buckets_an_unknown_token_is_refused(keras, kind, tmp_path):
    model = model_of(keras, kind, num_oov_indices=0)
    loaded = served(model, tmp_path)
    assert_answers_as(model, loaded, [TOKENS[kind][0][:4], TOKENS[kind][0][3::-1]])
    with pytest.raises(BadInput):
        loaded.predict(TOKENS[kind])


def test_an_inverse_lookup_gives_raw_ids(keras, tmp_path):
    x = keras.Input((None,), dtype="int64")
    model = keras.Model(x, keras.layers.IntegerLookup(vocabulary=[30, 10, 20], mask_token=0, invert=True)(x))
    ids = np.arange(-1, 7)[None]
    assert served(model, tmp_path).predict(ids).output.tolist() == np.asarray(model(ids)).tolist()


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
def test_the_exports_look_integers_up_too(keras, tmp_path):
    model = model_of(keras, "IntegerLookup", num_oov_indices=3, mask_token=0)
    assert_answers_as(model, served(model, tmp_path, formats=["keras", "savedmodel"]), TOKENS["IntegerLookup"])


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("StringLookup", {"output_mode": "multi_hot"}, "output_mode 'multi_hot'"),
        ("StringLookup", {"num_oov_indices": 2, "salt": 7}, "salt"),
        ("IntegerLookup", {"num_oov_indices": 2, "oov_method": "farmhash"}, "oov_method"),
    ],
)
def test_what_has_no_exact_form_is_refused_by_name(keras, kind, settings, named, tmp_path):
    with pytest.raises(Refusal, match=f"layer 'ids' .*{named}"):
        served(model_of(keras, kind, **settings), tmp_path)


def test_strings_of_every_length_fall_into_the_buckets_of_tensorflow():
    import tensorflow as tf

    texts = [np.random.default_rng(size).bytes(size) for size in range(270)]
    buckets = 2**62 + 1
    assert [fingerprint(text) % buckets for text in texts] == list(
        tf.strings.to_hash_bucket_fast(texts, buckets).numpy()
    )


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
def test_strings_go_through_the_server_and_a_table_and_numbers_do_not(keras, tmp_path):
    import tensorflow as tf

    model, row = model_of(keras, "StringLookup"), ["a", "zz", "b"]
    served(model, tmp_path)
    wanted = np.asarray(model(tf.constant([row])))
    with serving(tmp_path / "bundle") as server:
        tensor = {"name": model.layers[0].name, "datatype": "BYTES", "shape": [1, 3], "data": row}
        [output] = server.ok("POST", "/v2/models/bundle/infer", {"inputs": [tensor]})["outputs"]
        assert_close([np.array([output["data"]])], [wanted])
        steps = f"/sessions/{server.ok('POST', '/sessions', {'model': 'bundle'})['id']}/steps"
        assert_close([np.array([*server.ok("POST", steps, {"inputs": row})["outputs"].values()])], [wanted])
        assert server.post(steps, {"inputs": [1, 2, 3]}).status == 422
        assert server.post(steps, bytes(24), {"Content-Type": "application/octet-stream"}).status == 422
    (tmp_path / "in.csv").write_text("\n".join(["text", *row]))
    main(["predict", str(tmp_path / "bundle"), str(tmp_path / "in.csv"), "--output", str(tmp_path / "out.csv")])
    assert_close([np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[-1:, -3:]], [wanted])
