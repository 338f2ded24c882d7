"""What a user does on the page."""

from contextlib import contextmanager
from csv import reader

import numpy as np
from playwright.sync_api import expect

from tests.support.servers import eventually


@contextmanager
def opened(browser, port, path="/", **device):
    """Fails if the page throws, breaks its own policy, or asks anything of another address."""
    origin, faults = f"http://127.0.0.1:{port}", []
    with browser.new_context(**device) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(origin + path) or faults.append(request.url))
        reply = page.goto(origin + path)
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        yield page
    assert not faults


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


def downloaded(page):
    with page.expect_download() as saving:
        page.click("#download")
    return list(reader(saving.value.path().read_text("utf-8").splitlines()))
