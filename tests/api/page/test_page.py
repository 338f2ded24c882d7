from contextlib import ExitStack

import numpy as np
import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect

from gruserve.api.app import create_app
from gruserve.bundle import Layer, Signature, Tensor
from gruserve.bundle.processing import InputProcessing, OutputProcessing, Processing, Tokenizer
from gruserve.settings import Settings
from tests.api.page.driving import assert_shows, choose, csv, downloaded, opened, press
from tests.support import zoo as models
from tests.support.bundles import write_bundle
from tests.support.paths import ROOT
from tests.support.servers import assert_close, running, serving

X = models.frames(1, 6)[0]
WANTED = models.gru(X)
HOSTILE = "<img src=x onerror=alert(1)>"
PIXEL = """([x, y]) => {
  const canvas = document.getElementById("heat");
  return [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data];
}"""


@pytest.fixture(scope="module")
def page(browser, server):
    with opened(browser, server.port) as page:
        page.select_option("#models", "gru")
        expect(page.locator("#name")).to_have_text("gru")
        page.select_option("#speed", "0")
        yield page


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
    expect(page.locator("#error")).to_contain_text("line 2: 'x' in column 2 is not a number")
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
        for key in ("wrong", "“k”", "k"):
            page.fill("#key", key)
            page.press("#key", "Enter")
            expect(page.locator("#main" if key == "k" else "#error:has-text('key was not accepted')")).to_be_visible()
        expect(page.locator("#play")).to_be_focused()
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
        expect(page.locator("#remarks")).to_contain_text("padded to 2 tokens")
        page.fill("#data", "Good!\nso bad")
        page.click("#play")
        expect(page.locator("#answers td")).to_have_text(["Good!", "yes", "0", "so bad", "no", "0.6931"])


def test_a_file_that_is_opened_after_a_run_gives_its_own_numbers(page):
    choose(page, "twin")
    press(page, "step", 1)
    page.set_input_files("#file", {"name": "f.csv", "mimeType": "text/csv", "buffer": csv(X).encode()})
    expect(page.locator("#status")).to_contain_text("0 frames sent")
    press(page, "play", 6)
    assert_close(np.array(downloaded(page)[1:], float)[:, 1:], models.gru(X, seed=1))


def test_values_are_read_by_pointer_and_by_keyboard_and_pasted_data_stays(page):
    choose(page, "gru")
    page.fill("#data", csv(X[::-1]))
    press(page, "play", 6)
    page.hover("#chart", position={"x": 5, "y": 50})
    for frame in 0, 1:
        expect(page.locator("#reading")).to_contain_text(f"Frame {frame}:")
        shown = [float(cell.split()[-1]) for cell in page.text_content("#reading").split(", ")]
        assert_close(shown, models.gru(X[::-1])[frame])
        page.press("#chart", "ArrowRight")
    choose(page, "ahead")
    expect(page.locator("#remarks")).to_contain_text("set Window")
    choose(page, "gru")
    expect(page.locator("#data")).to_have_value(csv(X[::-1]))


def test_on_a_phone_a_message_covers_no_control_and_goes_with_its_cause(browser, server):
    with opened(browser, server.port, viewport={"width": 360, "height": 640}) as page:
        choose(page, "gru")
        page.fill("#data", "1,2,3\n1,x,3")
        page.press("#step", "Enter")
        expect(page.locator("#error")).to_be_in_viewport()
        error, play = (page.locator(place).bounding_box() for place in ("#error", "#play"))
        assert error["y"] + error["height"] <= play["y"]
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.fill("#data", csv(X))
        expect(page.locator("#error")).to_be_hidden()
        page.press("#step", "Enter")
        expect(page.locator("#status")).to_contain_text("1 frames sent")
        expect(page.locator("#step")).to_be_focused()
        page.press("#fork", "Enter")
        expect(page.get_by_role("button", name="fork 1")).to_be_focused()


def test_the_page_recovers_from_a_server_that_is_away_or_hangs(browser, server):
    with opened(browser, server.port) as page:
        choose(page, "gru")
        page.fill("#data", csv(X))
        press(page, "step", 1)
        page.context.set_offline(True)
        page.select_option("#models", "twin")
        expect(page.locator("#error")).to_contain_text("does not answer")
        expect(page.locator("#models")).to_have_value("gru")
        page.context.set_offline(False)
        press(page, "step", 2)
        # The step is applied, and its reply never comes.
        page.route("**/steps", lambda route: route.fetch(), times=1)
        page.click("#play")
        expect(page.locator("#error")).to_contain_text("does not answer")
        expect(page.locator("#play")).to_have_text("Play")
        press(page, "play", 6)
        assert_shows(page, WANTED[5])


def test_reset_takes_up_the_model_that_a_restarted_server_has(browser, tmp_path):
    with ExitStack() as stack:
        with serving(write_bundle(tmp_path / "m")) as first:
            page = stack.enter_context(opened(browser, first.port))
            page.fill("#data", csv(X))
            press(page, "step", 1)
        stack.enter_context(serving(write_bundle(tmp_path / "m", seed=1), on_port=first.port))
        page.click("#step")
        expect(page.locator("#error")).to_contain_text("Press Reset")
        press(page, "reset", 0)
        expect(page.locator("#error")).to_contain_text("model has changed")
        press(page, "step", 1)
        assert_shows(page, models.gru(X, seed=1)[0])


def test_a_token_model_takes_its_ids_on_one_line(browser, tmp_path):
    ids = Tensor("x", "int32", ("batch", "time"), vocabulary=5)
    signature = Signature((ids,), (Tensor("y", "float64", ("batch", "time", 2)),))
    graph = "(int32[B, T] x) => (double[B, T, 2] y) { LOOK_UP y = Gather(table, x) }"
    models.write(tmp_path / "m", signature, graph, lambda x: [models.TABLE[x]], np.ones((1, 2), "int32"))
    with serving(tmp_path / "m") as tokens, opened(browser, tokens.port) as page:
        expect(page.locator("#format")).to_contain_text("token ids from 0 to 4")
        page.fill("#data", "1, 4 2")
        press(page, "play", 3)
        assert_shows(page, models.TABLE[2])


def test_the_demo_forecasts_ahead_and_writes(browser, tmp_path):
    with serving(ROOT / "models") as demo, opened(browser, demo.port) as page:
        expect(page.locator("#name")).to_have_text("weather")
        press(page, "step", 1)
        expect(page.locator("#legend")).to_contain_text("12 frames ahead")
        choose(page, "opticks")
        page.fill("#data", "The Rays of Light")
        page.fill("#ahead", "30")
        page.get_by_role("button", name="Write").click()
        expect(page.locator("#answers th")).to_have_text(["Text", "Goes on", "Likeliest next"])
        assert len(page.locator("#answers td").nth(1).text_content()) == 30


def test_the_examples_of_the_api_reference_work_behind_a_key(browser, zoo):
    with serving(zoo, api_keys=["k"]) as locked, browser.new_page() as page:
        page.goto(f"http://127.0.0.1:{locked.port}/docs")
        page.get_by_role("button", name="Authorize").click()
        page.get_by_role("textbox").fill("k")
        with page.expect_response("**/openapi.json"):
            page.get_by_role("button", name="Apply credentials").click()
        page.get_by_role("button", name="Close").click()
        for path in "/predict", "/sessions", "/sessions/{id}/steps":
            block = page.locator(f'.opblock-post:has([data-path="{path}"])')
            block.locator(".opblock-summary-control").click()
            with page.expect_response(lambda reply: reply.request.method == "POST") as sent:
                block.get_by_role("button", name="Execute").click()
            assert sent.value.ok, sent.value.text()
