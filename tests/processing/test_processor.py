import json

import numpy as np
import pytest

from gruserve.bundle.processing import InputProcessing, Processing
from gruserve.errors import BadInput, Refusal, TooLarge
from gruserve.processing.processor import Processor
from gruserve.processing.text import text_vectorizer
from tests.processing.building import WORDS, processor, signature

NAMES = '[input]\nfeatures = ["a", "b", "c"]'
VOCABULARY = ["", "[UNK]", "rain", "roof"]


def tokenizing(folder, length, model=WORDS):
    config = {"word_index": json.dumps({"rain": 1, "roof": 2})}
    (folder / "t.json").write_text(json.dumps({"class_name": "Tokenizer", "config": config}))
    return processor(folder, f"[input]\ntokenizer = {{file = 't.json', length = {length}}}", model)


def test_frames_by_name_take_the_models_order(tmp_path):
    applied = processor(tmp_path, NAMES)
    frames = [[7, 8, 9], {"c": 3, "a": 1, "b": 2}]
    assert applied.decode("x", frames, batched=False) == [[7, 8, 9], [1, 2, 3]]
    assert applied.decode("x", [frames], batched=True) == [[[7, 8, 9], [1, 2, 3]]]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([{"a": 1, "b": 2}], "lacks 'c'"),
        ([{"a": 1, "b": 2, "c": 3, "d": 4}], "unknown feature 'd'"),
        ({"a": 1, "b": 2, "c": 3}, "a list is expected"),
    ],
)
def test_a_wrong_frame_is_refused_by_name(tmp_path, value, cause):
    with pytest.raises(BadInput, match=cause):
        processor(tmp_path, NAMES).decode("x", value, batched=False)


def test_labels_follow_the_highest_score_or_the_threshold(tmp_path):
    classes = processor(tmp_path, "[output]\nlabels = ['a', 'b', 'c']", signature(y=("batch", "time", 3)))
    assert classes.labels("y", np.eye(3)[[2, 0]]) == ["c", "a"]
    assert classes.labels("y", np.eye(3)[None, :0]) == [[]]
    assert processor(tmp_path, "[output]\nlabels = ['no', 'yes']").labels("y", np.array([[0.4], [0.6]])) == [
        "no",
        "yes",
    ]
    assert processor(tmp_path, "[output]\nlabels = ['no', 'yes']\nthreshold = 0").labels("y", np.array([0.4])) == "yes"


def test_a_tokenizer_takes_text_or_ids(tmp_path):
    applied = tokenizing(tmp_path, 3)
    assert applied.decode("x", ["Roof, rain!", ["hail"]], batched=True) == [[0, 2, 1], [0, 0, 0]]
    assert applied.decode("x", [[2, 1]], batched=True) == [[2, 1]]
    with pytest.raises(BadInput, match="row 1 must be one string"):
        applied.decode("x", ["rain", [1]], batched=True)


def test_only_unpadded_text_goes_to_a_session(tmp_path):
    with pytest.raises(BadInput, match="pads each text as a whole"):
        tokenizing(tmp_path, 3).decode("x", "rain", batched=False)
    assert tokenizing(tmp_path, "'any'").decode("x", "roof rain", batched=False) == [2, 1]
    with pytest.raises(BadInput, match="gives no tokens"):
        tokenizing(tmp_path, "'any'").decode("x", "hail", batched=False)


def test_padding_cannot_blow_a_small_request_up(tmp_path):
    with pytest.raises(TooLarge):
        tokenizing(tmp_path, 100_000).decode("x", [""] * 1000, batched=True)


def test_a_tokenizer_with_more_words_than_the_model_is_refused(tmp_path):
    with pytest.raises(Refusal, match=r"tokenizer\.file: .*ids up to 2, but the model knows 2"):
        tokenizing(tmp_path, 3, signature(("batch", "time"), dtype="int32", vocabulary=2))


@pytest.mark.parametrize(("shape", "listed"), [((None, 1), ["batch", 1]), ((None,), ["batch"])])
def test_a_vectorizer_is_listed_as_the_source_took_its_strings(shape, listed):
    vectorizer = text_vectorizer({}, VOCABULARY, input_shape=shape)
    applied = Processor(WORDS, Processing(inputs=(InputProcessing("x", vectorizer=vectorizer),)))
    assert applied.describe(WORDS.inputs[0]).items() >= {"dtype": "str", "shape": listed, "text": True}.items()
    assert applied.decode("x", np.array([["Rain"], ["hail roof"]]), batched=True) == [[2, 0], [1, 3]]
    with pytest.raises(BadInput, match="takes text"):
        applied.decode("x", [[2, 3]], batched=True)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"standardize": {"class_name": "function", "config": "strip_html"}}, "strip_html"),
        ({"split": "by_comma"}, "by_comma"),
        ({"output_mode": "tf_idf"}, "tf_idf"),
        ({"ragged": True}, "ragged"),
        ({"ngrams": "two"}, "ngrams"),
    ],
)
def test_a_vectorizer_that_cannot_be_matched_is_refused_by_name(config, cause):
    with pytest.raises(Refusal, match=f"'words' .*{cause}"):
        text_vectorizer(config, VOCABULARY, name="words")
