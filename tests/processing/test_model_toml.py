import random
import re
from contextlib import suppress

import msgspec
import pytest

from gruserve.bundle import Signature, Tensor
from gruserve.bundle.processing import Processing
from gruserve.errors import Refusal
from gruserve.processing.build import build_processing
from gruserve.processing.model_toml import ConvertTable, processing_files, read_model_toml
from tests.processing.building import SENSORS, WORDS, processing, signature

FULL = """window = 24
[input]
features = ["a", "b", "c"]
scaler = {mean = [1, 2, 3], std = 2}
[output]
scaler = {columns = ["b"]}
"""


def test_the_stored_form_stays_as_it_is_since_versions_depend_on_it(tmp_path):
    stored = msgspec.json.encode(processing(tmp_path, FULL))
    assert stored == (
        b'{"window":24,"inputs":[{"name":"x","features":["a","b","c"],'
        b'"scaler":{"center":[1.0,2.0,3.0],"spread":[2.0,2.0,2.0]}}],'
        b'"outputs":[{"name":"y","features":["b"],"scaler":{"center":[2.0],"spread":[2.0]}}]}'
    )
    assert msgspec.json.decode(stored, type=Processing) == processing(tmp_path, FULL)
    assert msgspec.json.encode(processing(tmp_path, "[input]\n[output]")) == b"{}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("windw = 3", "windw: unknown key; did you mean 'window'?"),
        *((f"window = {value}", "window: expected a whole number") for value in ("true", "2.5", "-1", "inf", "nan")),
        ("window = 1e9", "window: expected `int` <= 1000000"),
        ('window = "24"', "window: expected"),
        ("window = ", "not valid TOML: Invalid value (at"),
        ("format_version = 2", "format_version: invalid value 2"),
        ("[convert]\narchitectur = 'a'", "convert.architectur: unknown key; did you mean 'architecture'?"),
        ("[convert]\narchitecture = 'a.json'", "convert.architecture: there is no file 'a.json'"),
        ("[convert]\nstate = {h = 1}", "convert.state.h: expected"),
        ("[input]\nfeatures = ['a']", "input.features: 1 names, but 'x'"),
        ("[input]\nfeatures = ['a', 'a', 'b']", "input.features: 'a' appears 2 times"),
        ("[input]\nfeatures = ['a', 1, 'b']", "input.features[1]: expected `str`"),
        ("[inputs]\nfeatures = ['a']", "inputs.features: expected a table"),
        ("[inputs.z]", "inputs.z: the model has no such input"),
        ("[inputs.x]\nFeatures = []", "inputs.x.Features: unknown key; did you mean 'features'?"),
        ("[inputs.x.scaler]\nmen = 1", "inputs.x.scaler.men: unknown key; did you mean 'mean'?"),
        ("[input]\n[inputs.x]", "input: give either"),
        ("[input.scaler]\nmean = 1", "input.scaler: expected a file, or mean and std"),
        ("[input.scaler]\nmean = 1\nstd = [1, 0, 1]", "input.scaler: column 1 would be divided by zero"),
        ("[input.scaler]\nmean = nan\nstd = 1", "input.scaler: its numbers must be finite"),
        ("[input.scaler]\nmean = [1, 2]\nstd = 1", "input.scaler: it has 2 columns"),
        ("[input.scaler]\nmean = []\nstd = 1", "input.scaler: its lists hold 0 and 1"),
        ("[input.scaler]\nmin = 2\nmax = 1", "input.scaler: a range must run"),
        ("[input]\nscaler = '../scaler.pkl'", "input.scaler: '../scaler.pkl' is outside the folder"),
        ("[input]\nscaler = '/scaler.pkl'", "input.scaler: '/scaler.pkl' is outside the folder"),
        ("[input]\ntokenizer = 't.json'", "input.tokenizer: expected a table, such as"),
        ("[input.tokenizer]\nfile = 't.json'", "input.tokenizer.length: this key is required"),
        ("[input.tokenizer]\nfile = 't'\nlength = 3\npadding = 'left'", "input.tokenizer.padding: invalid value"),
        ("[input.tokenizer]\nfile = 't'\nlength = 3", "input.tokenizer: 'x' has shape"),
        ("[output]\nlabels = ['a', 'b', 'c']", "output.labels: 3 names"),
        ("[output]\nthreshold = 0", "output.threshold: expected"),
        ("[output]\nscaler = {columns = [0]}", "output.scaler.input: name an input that has a scaler"),
        (FULL.replace('["b"]', '["d"]'), "output.scaler.columns: 'd' is not among"),
        (FULL.replace('["b"]', "[3]"), "output.scaler.columns: the scaler has the columns 0 to 2"),
    ],
)
def test_a_mistake_names_its_key(tmp_path, text, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        processing(tmp_path, text)


def test_a_model_of_two_inputs_needs_their_names(tmp_path):
    model = Signature((*SENSORS.inputs, Tensor("site", "float32", ("batch", 1))), SENSORS.outputs)
    with pytest.raises(Refusal, match=r"input: the model has the inputs x, site; write \[inputs.NAME\]"):
        processing(tmp_path, FULL, model)
    assert processing(tmp_path, "[inputs.site]\nfeatures = ['height']", model).inputs[0].name == "site"


@pytest.mark.parametrize(
    ("written", "stored"), [("3", b'{"window":3}'), ("3.0", b'{"window":3}'), ("0", b"{}"), ("false", b"{}")]
)
def test_a_window_is_a_whole_number_or_none(tmp_path, written, stored):
    assert msgspec.json.encode(processing(tmp_path, f"window = {written}")) == stored


@pytest.mark.parametrize("left", [b"", b"\n", bytes(64)])
@pytest.mark.parametrize(
    ("line", "model"), [("scaler = 'side'", SENSORS), ("tokenizer = {file = 'side', length = 3}", WORDS)]
)
def test_a_named_file_that_a_failed_write_left_blank_is_refused(tmp_path, line, model, left):
    (tmp_path / "side").write_bytes(left)
    with pytest.raises(Refusal, match="'side'"):
        processing(tmp_path, f"[input]\n{line}", model)


def test_a_window_must_be_the_length_that_the_model_fixes(tmp_path):
    with pytest.raises(Refusal, match="window: 'x' takes exactly 12 frames"):
        processing(tmp_path, FULL, signature(("batch", 12, 3), frame_axis=1))


@pytest.mark.parametrize("line", ["architecture = 'm.py:build'", "architecture = 'm:f'", "custom_objects = 'm.py'"])
def test_code_needs_leave(tmp_path, line):
    (tmp_path / "model.toml").write_text(f"[convert]\n{line}")
    with pytest.raises(Refusal, match=rf"convert\.{line.split()[0]}: .*--allow-code"):
        read_model_toml(tmp_path / "weights.h5")


def test_conversion_options_come_with_absolute_paths(tmp_path):
    (tmp_path / "m.py").touch()
    text = "[convert]\narchitecture = 'm.py:build'\ncustom_objects = 'm.py'\ninputs = 'a:0'\nstate = {h = 'h2'}"
    (tmp_path / "model.toml").write_text(text)
    table = read_model_toml(tmp_path / "w.pt", allow_code=True).convert
    assert table == ConvertTable(f"{tmp_path / 'm.py'}:build", str(tmp_path / "m.py"), "a:0", (), {"h": "h2"})


def test_each_checkpoint_of_a_folder_finds_its_own_file(tmp_path):
    (tmp_path / "model.toml").write_text("checkpoint = 'epoch*'\nwindow = 1")
    (tmp_path / "best.model.toml").write_text("window = 2")
    for name in ("epoch1.h5", "epoch-saved/saved_model.pb", "epoch-own/model.h5", "held/model.h5"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "held/model.toml").write_text("window = 3")
    names = ["epoch1.h5", "best.h5", "other.h5", "epoch-saved", "epoch-own", "held"]
    assert [read_model_toml(tmp_path / name).window for name in names] == [1, 2, None, 1, None, 3]


def test_a_folder_stands_for_the_checkpoint_in_it(tmp_path):
    (tmp_path / "best.h5").touch()
    (tmp_path / "best.model.toml").write_text("window = 2")
    assert read_model_toml(tmp_path).window == 2


def test_a_link_may_not_lead_out_of_the_folder(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "private.json").touch()
    (tmp_path / "served/a.json").symlink_to(tmp_path / "private.json")
    with pytest.raises(Refusal, match=r"convert\.architecture: 'a\.json' is outside the folder"):
        processing(tmp_path / "served", "[convert]\narchitecture = 'a.json'")


def test_a_file_for_no_checkpoint_is_a_mistake(tmp_path):
    with pytest.raises(Refusal, match=r"checkpoint: 'modle\.h5' matches nothing"):
        processing(tmp_path, "checkpoint = 'modle.h5'")


def test_the_watcher_hears_of_named_files_even_if_they_are_missing_or_the_toml_is_broken(tmp_path):
    toml = tmp_path / "model.toml"
    toml.write_text("[convert]\narchitecture = 'm.py:f'\n[inputs.x]\nscaler = 's.pkl'\n[output.scaler]\nfile = 'y'")
    assert [file.name for file in processing_files(tmp_path / "m.h5")] == ["model.toml", "m.py", "s.pkl", "y"]
    toml.write_text("[conv")
    assert processing_files(tmp_path / "m.h5") == [toml]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "model.toml").write_bytes(FULL.replace("\n", "\r\n").encode(encoding))
    assert read_model_toml(tmp_path / "m.h5").window == 24


def test_a_scrambled_file_gives_processing_or_a_refusal(tmp_path):
    chance, words = random.Random(0), re.findall(r"\w+|\W", FULL)
    others = [*words, "inf", "true", "{}", "[]", "1e999", "file", "labels", "tokenizer", "inputs", "-1", "''"]
    for _ in range(500):
        changed = list(words)
        changed[chance.randrange(len(words))] = chance.choice(others)
        with suppress(Refusal):
            assert isinstance(processing(tmp_path, "".join(changed)), Processing)


@pytest.mark.parametrize(
    ("given", "content"),
    [
        ('"a é"', None),
        ('["a", " ", "é"]', None),
        ('{"é" = 2, a = 0, " " = 1}', None),
        ('"tokens.json"', b'["a", " ", "\\u00e9"]'),
        ('"tokens.json"', '{"é": 2, "a": 0, " ": 1}'.encode("utf-16")),
        ('"tokens.json"', '{"2": "é", "0": "a", "1": " "}'.encode()),
        ('"tokens.txt"', "a\r\n \r\né\r\n".encode("utf-8-sig")),
        ('{file = "tokens"}', "a é\n".encode()),
    ],
)
def test_a_vocabulary_is_read_as_people_keep_it(tmp_path, given, content):
    for name in ("tokens.json", "tokens.txt", "tokens") if content else ():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "model.toml").write_text(f"[input]\nvocabulary = {given}\n[output]\nlabels = {given}", "utf-8")
    signature = Signature(
        (Tensor("x", "int32", ("batch", "time"), vocabulary=3),), (Tensor("y", "float32", ("batch", 3)),)
    )
    found = build_processing(read_model_toml(tmp_path / "model.keras"), signature)
    assert found.inputs[0].vocabulary == found.outputs[0].labels == ("a", " ", "é")


@pytest.mark.parametrize(
    ("content", "message"),
    [("a\n\nb", "blank line 2"), ("a\nb", "2 entries"), ("a\nb\na", "2 times"), ('["a", "b", "c",]', "not valid")],
)
def test_a_vocabulary_that_would_shift_ids_is_refused(tmp_path, content, message):
    (tmp_path / "tokens.txt").write_text(content)
    (tmp_path / "model.toml").write_text('[input]\nvocabulary = "tokens.txt"')
    signature = Signature((Tensor("x", "int32", ("batch", "time"), vocabulary=3),), ())
    with pytest.raises(Refusal, match=message):
        build_processing(read_model_toml(tmp_path / "model.keras"), signature)
