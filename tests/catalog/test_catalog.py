import gc
import logging
import os
import shutil
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from gruserve.bundle import Tensor
from gruserve.bundle.processing import Processing
from gruserve.catalog.catalog import FIRST_RETRY_S, LINGER_S, Catalog
from gruserve.catalog.loader import Loader
from gruserve.errors import Refusal, UnknownModel, VersionMismatch
from tests.support.bundles import SIGNATURE, assert_answers_as, graph, version, write_bundle


class Clock:
    now_s = 0.0

    def __call__(self):
        return self.now_s


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def folder(tmp_path):
    return write_bundle(tmp_path / "models" / "a", seed=1).parent


@pytest.fixture
def start(tmp_path, clock):
    def start(*paths, bundle_dir=tmp_path / "bundles"):
        catalog = Catalog(paths, bundle_dir=bundle_dir, clock=clock)
        catalog.load()
        return catalog

    return start


def settle(catalog):
    catalog.refresh()
    catalog.refresh()


def names(catalog):
    return [model.name for model in catalog.models()]


def test_a_folder_serves_each_model_under_its_name(start, folder):
    write_bundle(folder / "b", seed=2)
    catalog = start(folder)
    assert_answers_as(catalog.current("a"), 1)
    assert_answers_as(catalog.current("b"), 2)
    for name in ("c", None):
        with pytest.raises(UnknownModel, match="'a', 'b'"):
            catalog.current(name)


def test_the_only_model_needs_no_name_even_if_its_path_is_given_twice(start, folder):
    assert start(folder / "a", folder).current(None).name == "a"


def test_one_bad_model_in_a_folder_does_not_stop_the_others(start, folder, caplog):
    (write_bundle(folder / "bad") / "model.onnx").write_bytes(b"half")
    catalog = start(folder)
    assert names(catalog) == ["a"]
    assert f"bundle {folder / 'bad'} is damaged" in catalog.problems()["bad"]
    assert "'bad' is not served" in caplog.text
    with pytest.raises(UnknownModel, match="damaged"):
        catalog.current("bad")


def test_a_bad_model_that_was_asked_for_or_is_the_only_one_is_refused(start, folder, tmp_path):
    bad = write_bundle(tmp_path / "other" / "bad")
    (bad / "model.onnx").write_bytes(b"half")
    for paths in ([folder, bad], [bad.parent]):
        with pytest.raises(Refusal, match="bad is damaged"):
            start(*paths)
    with pytest.raises(Refusal, match="nowhere does not exist"):
        start(folder, tmp_path / "nowhere")


def test_a_damaged_bundle_is_refused_although_its_version_is_in_the_bundle_store(start, folder):
    start(folder)
    (folder / "a" / "model.onnx").write_bytes(graph(2))
    with pytest.raises(Refusal, match="off by"):
        start(folder)


@pytest.mark.parametrize("part", ["manifest.json", "probes.npz"])
def test_the_graph_of_an_incomplete_bundle_is_not_served_as_a_checkpoint(start, folder, part):
    (folder / "a" / part).unlink()
    for path in (folder, folder / "a"):
        with pytest.raises(Refusal, match=part):
            start(path)


def test_an_empty_folder_waits_for_models(start, tmp_path):
    (tmp_path / "empty").mkdir()
    catalog = start(tmp_path / "empty")
    with pytest.raises(UnknownModel, match="none is served yet"):
        catalog.current(None)
    write_bundle(tmp_path / "empty" / "late", seed=3)
    settle(catalog)
    assert_answers_as(catalog.current("late"), 3)


def test_files_that_are_still_changing_are_left_alone(start, folder):
    catalog = start(folder)
    for seed in (2, 3, 4):
        shutil.rmtree(folder / "a")
        write_bundle(folder / "a", seed=seed, warnings=("!" * seed,))
        catalog.refresh()
        assert catalog.current("a").version == version(1)
    catalog.refresh()
    assert_answers_as(catalog.current("a"), 4)


def test_an_old_version_is_held_until_its_last_user_goes(start, folder, clock):
    catalog = start(folder)
    old = weakref.ref(catalog.current("a"))
    write_bundle(folder / "a", seed=2)
    settle(catalog)
    assert_answers_as(catalog.current("a"), 2)
    assert catalog.unload_unused(lambda model: False) == [], "a request may be on its way to it"
    clock.now_s += LINGER_S
    assert catalog.unload_unused(lambda model: True) == []
    assert_answers_as(catalog.loaded("a", version(1)), 1)
    assert catalog.old_versions("a") == [version(1)]

    clock.now_s += LINGER_S
    assert [model.version for model in catalog.unload_unused(lambda model: False)] == [version(1)]
    gc.collect()
    assert old() is None
    assert catalog.loaded("a", version(1)) is None
    assert_answers_as(catalog.current("a"), 2)


def test_rolling_back_makes_the_old_version_current_again(start, folder):
    catalog = start(folder)
    for seed in (2, 1):
        write_bundle(folder / "a", seed=seed)
        settle(catalog)
    assert_answers_as(catalog.current("a"), 1)
    assert catalog.old_versions("a") == [version(2)]


def test_a_replica_or_a_restart_fetches_an_old_version_once(start, folder):
    start(folder)
    write_bundle(folder / "a", seed=2)
    replica = start(folder)
    assert replica.loaded("a", version(1)) is None
    with ThreadPoolExecutor(4) as pool:
        (model,) = set(pool.map(lambda _: replica.fetch("a", version(1)), range(8)))
    assert_answers_as(model, 1)


@pytest.mark.parametrize("wanted", [version(2), version(3), "", "../models/a", "\0", "\ud800", "f" * 5000])
def test_only_a_version_that_was_served_under_the_name_can_be_fetched(start, folder, wanted):
    write_bundle(folder / "b", seed=2)
    with pytest.raises(VersionMismatch, match="not to be had"):
        start(folder).fetch("a", wanted)


def test_a_damaged_old_version_is_not_served(start, folder, tmp_path):
    start(folder)
    write_bundle(folder / "a", seed=2)
    (tmp_path / "bundles" / version(1) / "model.onnx").write_bytes(graph(3))
    with pytest.raises(VersionMismatch, match="damaged"):
        start(folder).fetch("a", version(1))


def test_a_damaged_bundle_store_is_mended_from_the_source(start, folder, tmp_path):
    for _ in range(3):
        model = start(folder).current("a")
        assert_answers_as(model, 1)
        (model.folder / "model.onnx").write_bytes(graph(3))


def test_the_first_format_of_the_bundle_dir_is_read(start, folder, tmp_path):
    write_bundle(tmp_path / "bundles" / version(7), seed=7)
    served = tmp_path / "bundles" / ".served"
    served.mkdir()
    pointer = f'{{"format_version":1,"bundle":"{version(7)}"}}'
    (served / f"ca978112ca1bbdcafac231b39a23dc4d-{version(7)}").write_text(pointer)
    assert_answers_as(start(folder).fetch("a", version(7)), 7)


@pytest.mark.parametrize("part", ["model.onnx", "probes.npz", "manifest.json"])
@pytest.mark.parametrize("fault", ["cut", "deleted"])
def test_a_half_copied_replacement_leaves_the_old_version_serving(start, folder, caplog, part, fault):
    catalog = start(folder)
    file = write_bundle(folder / "a", seed=2) / part
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2]) if fault == "cut" else file.unlink()
    settle(catalog)
    settle(catalog)
    assert_answers_as(catalog.current(None), 1)
    assert str(folder / "a") in catalog.problems()["a"]
    assert caplog.text.count(f"'a' stays at version {version(1)}") == 1

    file.write_bytes(whole)
    settle(catalog)
    assert_answers_as(catalog.current("a"), 2)
    assert catalog.problems() == {}


def test_a_failure_is_tried_again_later(start, folder, clock, monkeypatch):
    catalog = start(folder)
    write_bundle(folder / "a", seed=2)
    with monkeypatch.context() as patch:
        patch.setattr(Loader, "load", lambda *_: bytearray(2**62))
        settle(catalog)
    settle(catalog)
    assert "MemoryError" in catalog.problems()["a"]
    clock.now_s += FIRST_RETRY_S
    catalog.refresh()
    assert_answers_as(catalog.current("a"), 2)


def test_touching_a_file_loads_nothing(start, folder):
    catalog = start(folder)
    model = catalog.current("a")
    os.utime(folder / "a" / "model.onnx", (1, 1))
    settle(catalog)
    assert catalog.current("a") is model


def test_new_processing_of_the_same_version_are_served_and_outlast_a_restart(start, folder):
    catalog = start(folder)
    write_bundle(folder / "a", seed=1, processing=Processing(window=9))
    settle(catalog)
    assert catalog.old_versions("a") == []
    for served in (catalog, start(folder)):
        assert served.current("a").manifest.processing.window == 9


def test_a_version_cannot_change_its_tensors_under_its_sessions(start, folder):
    catalog = start(folder)
    stricter = msgspec.structs.replace(SIGNATURE, inputs=(Tensor("x", "float32", ("batch", 5, 3)),))
    write_bundle(folder / "a", seed=1, signature=stricter)
    settle(catalog)
    assert catalog.current("a").signature == SIGNATURE
    assert "other inputs, outputs or state" in catalog.problems()["a"]


def test_a_removed_model_takes_no_new_work_but_its_sessions_go_on(start, folder):
    catalog = start(folder)
    shutil.rmtree(folder / "a")
    catalog.refresh()
    assert names(catalog) == ["a"]
    catalog.refresh()
    assert names(catalog) == []
    assert_answers_as(catalog.loaded("a", version(1)), 1)
    assert_answers_as(start(folder).fetch("a", version(1)), 1)


def test_a_served_path_that_goes_away_keeps_its_models(start, folder):
    catalog = start(folder)
    away = folder.rename(folder.with_name("away"))
    settle(catalog)
    assert_answers_as(catalog.current("a"), 1)
    assert "does not exist" in catalog.problems()["a"]
    away.rename(folder)
    settle(catalog)
    assert catalog.problems() == {}


def test_switching_a_link_replaces_the_model(start, folder, tmp_path):
    link = tmp_path / "live"
    link.symlink_to(folder / "a")
    catalog = start(link)
    link.unlink()
    link.symlink_to(write_bundle(tmp_path / "next", seed=2))
    settle(catalog)
    assert_answers_as(catalog.current("live"), 2)


def test_a_clash_of_names_is_refused_at_the_start_and_later_leaves_the_first(start, folder, tmp_path):
    (tmp_path / "more").mkdir()
    catalog = start(tmp_path / "more", folder)
    write_bundle(tmp_path / "more" / "a", seed=2)
    settle(catalog)
    assert_answers_as(catalog.current("a"), 1)
    assert "share the name 'a'" in catalog.problems()["a"]
    with pytest.raises(Refusal, match="share the name 'a'"):
        start(folder, tmp_path / "more")


def test_nothing_is_written_beside_the_models_and_the_bundle_store_is_not_served(start, folder):
    before = sorted(folder.rglob("*"))
    start(folder)
    assert sorted(folder.rglob("*")) == before
    for inside in (folder / "kept", folder / "a" / "kept"):
        catalog = start(folder, bundle_dir=inside)
        settle(catalog)
        assert (names(catalog), catalog.problems()) == (["a"], {})


def test_replicas_may_fill_one_bundle_store_at_once(start, folder, tmp_path):
    with ThreadPoolExecutor(6) as pool:
        folders = set(pool.map(lambda _: start(folder).current("a").folder, range(6)))
    assert folders == {tmp_path / "bundles" / version(1)}


def test_a_bundle_dir_that_cannot_be_written_is_refused_unless_it_is_the_default(
    start, folder, tmp_path, monkeypatch, caplog
):
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match="--bundle-dir"):
        start(folder, bundle_dir=tmp_path / "file" / "bundles")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "file")
    assert_answers_as(start(folder, bundle_dir=None).current("a"), 1)
    assert "will not outlast a restart" in caplog.text

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "file"))
    assert start(folder, bundle_dir=None).current("a").folder == folder / "a"


def test_the_watcher_replaces_a_model_by_itself(start, folder, caplog):
    caplog.set_level(logging.INFO)
    catalog = start(folder)
    catalog.watch(0.01)
    write_bundle(folder / "a", seed=2)
    deadline = time.monotonic() + 60
    while catalog.current("a").version != version(2) and time.monotonic() < deadline:
        time.sleep(0.01)
    catalog.close()
    assert f"serving model 'a', version {version(2)}, on cpu" in caplog.text
