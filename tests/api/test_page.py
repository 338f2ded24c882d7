import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from gruserve.api.app import create_app
from gruserve.bundle import Layer, Signature, Tensor
from gruserve.bundle.processing import InputProcessing, OutputProcessing, Processing, Tokenizer
from gruserve.settings import Settings
from tests.support import zoo as models
from tests.support.bundles import write_bundle
from tests.support.servers import eventually, running, serving

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FLAGS += ["--no-first-run", "--disable-sync"]
X = models.frames(1, 6)[0]
WANTED = models.gru(X)
HOSTILE = "<img src=x onerror=alert(1)>"
PIXEL = """([x, y]) => {
  const canvas = document.getElementById("heat");
  return [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data];
}"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@contextmanager
def opened(browser, port, path="/"):
    """Fails if the page throws, breaks its own policy, or asks anything of another address."""
    origin, faults = f"http://127.0.0.1:{port}", []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(origin + path) or faults.append(request.url))
        reply = page.goto(origin + path)
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        yield page
    assert not faults


@pytest.fixture(scope="module")
def page(browser, server):
    with opened(browser, server.port) as page:
        page.select_option("#models", "gru")
        expect(page.locator("#name")).to_have_text("gru")
        page.select_option("#speed", "0")
        yield page


def choose(page, model):
    page.select_option("#models", model)
    expect(page.locator("#name")).to_have_text(model)


def csv(rows, delimiter=","):
    return "\n".join(delimiter.join(map(str, row)) for row in rows)


def press(page, button, frames_sent):
    page.click(f"#{button}")
    expect(page.locator("#status")).to_contain_text(f"{frames_sent} frames sent")


def assert_shows(page, wanted):
    def matches():
        shown = [float(text) for text in page.locator("#legend b").all_text_contents()]
        return len(shown) == len(wanted) and np.allclose(shown, wanted, rtol=1e-3, atol=2e-5)

    eventually(matches)


def test_pasted_frames_play_fork_and_reset(page):
    choose(page, "gru")
    expect(page.locator("#layers li")).to_have_text(["gruGRUcpu"])
    expect(page.locator("#badges")).to_contain_text("streams")
    page.fill("#data", csv(X[:4]))
    press(page, "play", 4)
    assert_shows(page, WANTED[3])
    for unit, value in enumerate(WANTED[3]):
        end = np.array([0xC8, 0x43, 0x1F] if value > 0 else [0x21, 0x66, 0xAC])
        colour = page.evaluate(PIXEL, [0.9, (unit + 0.5) / 4 * 0.9])
        np.testing.assert_allclose(colour[:3], 0xF7 + (end - 0xF7) * abs(value), atol=2)

    page.click("#fork")
    expect(page.get_by_role("button", name="fork 1")).to_have_attribute("aria-pressed", "true")
    page.fill("#data", str(X[4:].tolist()))
    press(page, "play", 6)
    assert_shows(page, WANTED[5])
    page.get_by_role("button", name="main").click()
    assert_shows(page, WANTED[3])
    press(page, "reset", 0)
    press(page, "step", 1)
    assert_shows(page, WANTED[0])


def test_a_dropped_file_is_read_by_column_name_and_gets_a_label(page):
    choose(page, "sensors")
    raw = X * models.SPREAD + models.CENTER
    text = "Roof\nC;B;A\n" + csv(raw[:, ::-1], ";").replace(".", ",")
    make = "bytes => { const t = new DataTransfer(); t.items.add(new File([new Uint8Array(bytes)], 'f')); return t; }"
    page.dispatch_event("#drop", "drop", {"dataTransfer": page.evaluate_handle(make, list(text.encode("utf-16")))})
    expect(page.locator("#data")).to_have_value(text)
    press(page, "play", 6)
    assert_shows(page, WANTED[-1] * 2 + 10)
    expect(page.locator("#label")).to_have_text("nesw"[WANTED[-1].argmax()])


def test_a_model_that_looks_ahead_runs_whole_or_in_a_window(page):
    choose(page, "ahead")
    expect(page.locator("#remarks")).to_contain_text("reads future frames")
    expect(page.locator("#fork")).to_be_hidden()
    page.fill("#data", csv(X))
    page.click("#play")
    assert_shows(page, X[-1])
    page.fill("#window", "3")
    page.press("#window", "Enter")
    press(page, "step", 1)
    press(page, "step", 2)
    assert_shows(page, X[1])


@pytest.mark.parametrize("model", ["tokens", "strided", "alone", "windowed"])
def test_the_example_suits_any_model(page, model):
    choose(page, model)
    for count in (1, 2, 3):
        press(page, "step", count)
    expect(page.locator("#legend b").first).to_be_visible()
    expect(page.locator("#error")).to_be_hidden()


def test_bad_data_and_a_lost_session_are_explained(page, server):
    choose(page, "gru")
    page.fill("#data", "1,2,3\n1,x,3")
    page.click("#play")
    expect(page.locator("#error")).to_have_text('Line 2: "x" is not a number.')
    page.fill("#data", csv(X))
    press(page, "step", 1)
    server.clock.now += 10**6
    page.click("#step")
    expect(page.locator("#error")).to_contain_text("Press Reset")
    press(page, "reset", 0)
    press(page, "step", 1)
    assert_shows(page, WANTED[0])


def test_behind_a_key_and_a_prefix_names_stay_text(browser, tmp_path):
    labels = OutputProcessing("y", labels=tuple(f"{HOSTILE}{index}" for index in range(4)))
    around = Processing(inputs=(InputProcessing("x", (HOSTILE, "b", "c")),), outputs=(labels,))
    write_bundle(tmp_path / "m", layers=(Layer(HOSTILE, HOSTILE),), warnings=(HOSTILE,), processing=around)
    app = create_app(Settings(paths=[tmp_path / "m"], device="cpu", api_keys=["k"], bundle_dir=tmp_path / "bundles"))
    outer = FastAPI(lifespan=lambda _: app.router.lifespan_context(app))
    outer.mount("/under/here", app)
    with running(uvicorn.Config(outer, log_config=None)) as port, opened(browser, port, "/under/here") as page:
        for key in ("wrong", "k"):
            page.fill("#key", key)
            page.press("#key", "Enter")
            expect(page.locator("#error" if key == "wrong" else "#main")).to_be_visible()
        press(page, "step", 1)
        for place in ("#layers", "#remarks", "#inputs", "#legend", "#label"):
            expect(page.locator(place)).to_contain_text(HOSTILE)
        assert page.locator("main img").count() == 0


def test_texts_get_their_labels(browser, tmp_path):
    words = Tokenizer((("good", 1), ("bad", 2)), "!", " ", True, False, length=2)
    around = Processing(
        inputs=(InputProcessing("x", tokenizer=words),), outputs=(OutputProcessing("y", labels=("yes", "no")),)
    )
    signature = Signature((Tensor("x", "float32", ("batch", "time")),), (Tensor("y", "float32", ("batch",)),), (), "-")
    graph = "(float[B, T] x) => (float[B] y) { AXES sum = ReduceSum<keepdims = 0>(x, at1) y = Log(sum) }"
    models.write(
        tmp_path / "m", signature, graph, lambda x: [np.log(x.sum(1))], np.ones((1, 2), "f"), processing=around
    )
    with serving(tmp_path / "m") as texts, opened(browser, texts.port) as page:
        page.fill("#data", "Good!\nso bad")
        page.click("#play")
        expect(page.locator("#answers td")).to_have_text(["Good!", "yes", "0", "so bad", "no", "0.6931"])
