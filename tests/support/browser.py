"""Fixtures for tests that open a page in Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.components import program
from tests.support.waiting import LIMIT_SECONDS

FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip
expect.set_options(timeout=LIMIT_SECONDS * 1000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Fails a test that leaves anything in `page.complaints`."""
    # Chromium cannot be told to trust a test's own certificate authority.
    page = browser.new_page(
        viewport={"width": 1280, "height": 900}, timezone_id="UTC", ignore_https_errors=True
    )
    page.set_default_timeout(LIMIT_SECONDS * 1000)
    page.complaints, page.asked = [], []
    page.on("console", lambda message: page.complaints.append(message.text))
    page.on("pageerror", lambda error: page.complaints.append(str(error)))
    page.on("request", lambda request: page.asked.append(request.url))
    yield page
    page.close()
    assert page.complaints == []


OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
# The least contrast ratio between any text and what is behind it, as WCAG 2 defines it.
LEAST_CONTRAST = """() => {
    const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((part) => part / 255)
        .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4))
        .reduce((sum, part, index) => sum + part * [0.2126, 0.7152, 0.0722][index], 0.05);
    const ground = (element) => {
        const colour = getComputedStyle(element).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? ground(element.parentElement) : colour;
    };
    const elements = [...document.querySelectorAll("body :not(svg, svg *)")];
    return Math.min(...elements.filter((element) => element.textContent).map((element) => {
        let opacity = 1;
        for (let each = element; each; each = each.parentElement) {
            opacity *= getComputedStyle(each).opacity;
        }
        // Faded text has no place on the page, so it counts as unreadable.
        const ink = opacity < 1 ? ground(element) : getComputedStyle(element).color;
        const ratio = light(ink) / light(ground(element));
        return Math.max(ratio, 1 / ratio);
    }));
}"""


def open_all(page):
    page.evaluate(
        "document.querySelectorAll('[aria-expanded=false]').forEach((row) => row.click())"
    )
