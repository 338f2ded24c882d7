import json
import random
import string

import pytest

from gruserve.bundle.processing import InputProcessing, Processing
from gruserve.processing.processor import Processor
from gruserve.processing.text import TokenizerEncoder, keras_tokenizer, text_vectorizer
from tests.processing.building import WORDS

pytestmark = pytest.mark.tensorflow

PIECES = [
    *["the", "The", "rain", "RAIN", "roof's", "Café", "CAFÉ", "İstanbul", "ΟΔΟΣ", "雨", "🌧", "[UNK]", "<oov>", "true"],
    *[" "] * 14,
    *"\t\n\r\v\f\x1c\x85\xa0\u2003“—",
    *string.punctuation,
]
chance = random.Random(0)
TEXTS = ["", " ", "unheard", *("".join(chance.choices(PIECES, k=chance.randrange(25))) for _ in range(200))]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_words": 6},
        {"num_words": 6, "oov_token": "<oov>"},
        {"num_words": 1, "oov_token": "<oov>"},
        {"oov_token": "the"},
        {"oov_token": True, "filters": string.punctuation.replace("'", "")},
        {"lower": False, "filters": "", "split": ","},
        {"split": "in"},
        {"char_level": True, "num_words": 20, "oov_token": "?"},
    ],
    ids=str,
)
def test_a_tokenizer_gives_the_ids_of_keras(options):
    from tf_keras.preprocessing.sequence import pad_sequences
    from tf_keras.preprocessing.text import Tokenizer

    source = Tokenizer(**options)
    source.fit_on_texts([text for text in TEXTS[3:60] if "true" not in text])
    ids = source.texts_to_sequences(TEXTS)
    assert list(map(TokenizerEncoder(keras_tokenizer(source.to_json(), None, "pre", "pre")), TEXTS)) == ids
    for padding, truncating in [("pre", "post"), ("post", "pre")]:
        ours = TokenizerEncoder(keras_tokenizer(json.dumps(source.to_json()), 4, padding, truncating))
        assert list(map(ours, TEXTS)) == pad_sequences(ids, 4, padding=padding, truncating=truncating).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"output_sequence_length": 4, "max_tokens": 8},
        {"standardize": "lower", "ngrams": 3},
        {"standardize": "strip_punctuation", "ngrams": (3, 1), "output_sequence_length": 9},
        {"standardize": None},
        {"split": "character", "standardize": None, "ngrams": 2},
        {"split": None, "output_sequence_length": 5},
    ],
    ids=str,
)
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_vectorizer_gives_the_ids_of_keras(package, options):
    import tensorflow as tf

    layer = __import__(package).layers.TextVectorization(**options)
    rows = [chance.choices([*PIECES, ""], k=3) for _ in TEXTS] if options.get("split", "") is None else TEXTS
    tokens = layer._preprocess(tf.constant(rows[:60]))
    known = {token.decode() for row in tokens.numpy() for token in row} - {"", "[UNK]"}
    layer.set_vocabulary(sorted(known)[: options.get("max_tokens", 10**6) - 2])
    ours = text_vectorizer(json.loads(json.dumps(layer.get_config())), layer.get_vocabulary())
    processor = Processor(WORDS, Processing(inputs=(InputProcessing("x", vectorizer=ours),)))
    assert processor.decode("x", rows, batched=True) == layer(tf.constant(rows)).numpy().tolist()
