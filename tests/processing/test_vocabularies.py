from pathlib import Path

import pytest

from gruserve.processing.triton_config import read_config
from gruserve.processing.vocabularies import read_vocabulary, tokens_of


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("tea \r\ngreen tea \r\n   \r\n", ("tea", "green tea")),
        ("a \n \n[\n1\n", ("a", " ", "[", "1")),
        ("ab \n", ("a", "b", " ")),
        ('{"1": "b", "0": "a"}', ("a", "b")),
    ],
)
def test_a_file_gives_its_entries(text, tokens):
    assert tokens_of(read_vocabulary(text)) == tokens


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tea\n  \nmilk\n", "blank line 2"),
        ('// exported\n{"a": 0, "b": 1}', "not valid"),
        ('```json\n[\n "a",\n "b"\n]\n```', "not valid"),
        ("", "at least two"),
    ],
)
def test_a_file_that_would_shift_ids_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        tokens_of(read_vocabulary(text))


def test_a_comment_in_a_triton_config_ends_at_any_line_end():
    text = '# state\rsequence_batching { state [{ input_name: "h" output_name: "h2" }] }'
    assert read_config(Path("config.pbtxt"), text) == ({"h": "h2"}, ())
