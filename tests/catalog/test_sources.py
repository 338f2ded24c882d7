import shutil

import pytest

from gruserve.catalog.sources import scan
from gruserve.errors import Refusal
from gruserve.sessions.stores.folder import FILE_NAME
from tests.support.bundles import write_bundle
from tests.support.paths import CHECKPOINTS


@pytest.mark.parametrize("changed", ["model.toml", "scaler.json", "layers.py", "neighbour.py", "package/part.py"])
def test_every_file_that_decides_the_answers_is_watched(tmp_path, changed):
    shutil.copy(CHECKPOINTS / "keras216-defaults" / "model.h5", tmp_path)
    (tmp_path / "model.toml").write_text('[convert]\ncustom_objects = "layers.py"\n[input]\nscaler = "scaler.json"\n')
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "__init__.py").touch()
    (source,) = scan([tmp_path], {}).sources.values()
    (tmp_path / "notes.txt").touch()
    source.check_unchanged()
    with (tmp_path / changed).open("a") as file:
        file.write("\n")
    with pytest.raises(Refusal, match="changed while"):
        source.check_unchanged()


@pytest.mark.parametrize("state_dir", [".", "state", "a", "a/state"])
def test_the_files_of_a_state_folder_are_not_looked_into(tmp_path, state_dir):
    write_bundle(tmp_path / "a")
    before = scan([tmp_path], {})
    (tmp_path / state_dir).mkdir(exist_ok=True)
    for name in (FILE_NAME, f"{FILE_NAME}-wal"):
        shutil.copy(CHECKPOINTS / "keras216-defaults" / "model.h5", tmp_path / state_dir / name)
    assert scan([tmp_path], {}) == before
