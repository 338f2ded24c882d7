"""One set of files, through the page in a browser and through `gruserve predict`."""

import csv
import io

import numpy as np
import pytest
from playwright.sync_api import expect

from gruserve.bundle.processing import InputProcessing, Processing, Scaler
from gruserve.cli import main
from tests.api.page.driving import choose, downloaded, opened
from tests.scoring.test_files_as_people_save_them import DOUBTFUL, NAMED, SAME, UNNAMED
from tests.support.bundles import version, write_bundle
from tests.support.servers import assert_close, serving

FILES = [
    *((content, "named") for content in SAME.values()),
    *((SAME[form], "unnamed") for form in ("dates", "spaced thousands", "title")),
    *(
        (text, "named" if wanted is NAMED else "unnamed")
        for text, wanted, _ in DOUBTFUL
        if text and wanted in (NAMED, UNNAMED)
    ),
    ("a;b;c\n17;77;1.001\n18;78;1.002\n", "unnamed"),
    ("a;b;c\n17;77;1.000,3\n", "unnamed"),
    ("day,a,b,c\n2020-05-02,1,2,3\n2020-05-01,4,5,6\n", "unnamed"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, scaler = tmp_path_factory.mktemp("models"), Scaler((0.0, 0.0, 1000.0), (2.0, 30.0, 20.0))
    for seed, (name, features) in enumerate({"named": tuple(NAMED.names), "unnamed": ()}.items()):
        around = Processing(inputs=(InputProcessing("x", features, scaler),))
        write_bundle(folder / name, processing=around, version=version(seed))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as running:
        yield running


@pytest.fixture(scope="module")
def page(browser, server):
    with opened(browser, server.port) as page:
        page.select_option("#speed", "0")
        yield page


@pytest.mark.parametrize(("content", "model"), FILES, ids=range(len(FILES)))
def test_the_page_gives_the_commands_numbers_or_its_message(page, folder, tmp_path, capsys, content, model):
    (file := tmp_path / "f.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    status = main(["predict", str(folder / model), str(file), "--device", "cpu"])
    printed = capsys.readouterr()
    choose(page, model)
    page.click("#example")
    with page.expect_response("**/page/read*"):
        page.set_input_files("#file", file)
    if status:
        expect(page.locator("#error")).to_contain_text(printed.err.rpartition(str(file))[2].strip())
        return
    rows = np.array(list(csv.reader(io.StringIO(printed.out)))[1:], float)
    page.click("#play")
    expect(page.locator("#status")).to_contain_text(f"at {len(rows)} of {len(rows)}")
    assert_close(np.array(downloaded(page)[1:], float)[:, 1:], rows[:, 1:])


def test_the_flags_that_a_message_names_are_on_the_page(page):
    choose(page, "unnamed")
    page.fill("#data", "day;a;b;c\n02/01/2020;1;2;1.001\n01/02/2020;4;5;1.002\n")
    page.click("#options summary")
    page.fill("#time", "day")
    page.select_option("#dates", "mdy")
    page.select_option("#decimal", "comma")
    with page.expect_response("**/page/read*") as read:
        page.click("#play")
    assert read.value.json()["inputs"] == {"x": [[4, 5, 1002], [1, 2, 1001]]}
    page.reload()


def test_a_file_beyond_the_servers_limits_is_sent_to_the_command(folder):
    with serving(folder / "unnamed", max_frames=5) as small:
        reply = small.post("/page/read", b"1,2,3\n" * 6)
        assert (reply.status, "gruserve predict" in reply.body["detail"]) == (413, True)
