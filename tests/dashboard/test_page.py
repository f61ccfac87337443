"""The page, in headless Chromium, against a daemon."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.web import eventually, report_waits, url_of
from tests.end_to_end.deploy.programs import program
from tests.samples import put_files

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# The contrast of each piece of text against the nearest background behind it, as WCAG defines it.
LOWEST_CONTRAST = """() => {
  const light = (color) => color.match(/[\\d.]+/g).slice(0, 3).map((value) => value / 255)
    .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4))
    .reduce((total, value, index) => total + value * [0.2126, 0.7152, 0.0722][index], 0.05);
  const ink = (element) => getComputedStyle(element)[element.tagName === "text" ? "fill" : "color"];
  const behind = (element) => {
    const color = getComputedStyle(element).backgroundColor;
    return color === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : color;
  };
  return Math.min(...[...document.querySelectorAll("body *")]
    .filter((element) => element.checkVisibility() && [...element.childNodes].some((node) => node.data?.trim()))
    .map((element) => light(ink(element)) / light(behind(element)))
    .map((ratio) => Math.max(ratio, 1 / ratio)));
}"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser):
    """It fails the test on a script's error, a breach of the policy, or a request to another site."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda note: re.search("ERR_|status of 503", note.text) or problems.append(note.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url))
    yield page
    page.close()
    assert not problems


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_text(name))


@pytest.mark.slow
def test_from_empty_through_a_job_to_a_daemon_that_has_gone(page, make_node, store, prefix):
    node = make_node(gpu_price=3.6, ram_limit="64MiB", disk_limit="0")
    node.connect().client.connect()
    page.goto(node.status()["dashboard_url"])
    expect(page.get_by_text("Nothing has been read yet")).to_be_visible()
    expect(page.get_by_text("tiercache warm s3://")).to_be_visible()

    put_files(store, prefix, 8, 1024)
    data = node.dataset(prefix, format="files")
    for index in [0, 1, 2, 3] * 4:
        data[index]
    report_waits(node, "resnet", 1000.0, decode=400.0, store=100.0)
    expect(row(page, "resnet")).to_contain_text(re.compile(r"50% of the time.*8\.3 min in all, \$0\.50 of GPU.*decode"))
    expect(row(page, prefix)).to_contain_text("50% of 8 KiB")
    expect(page.locator("#totals")).to_contain_text(re.compile("Hit rate75%.*Served to jobs16 KiB4 KiB fetched"))
    expect(page.get_by_text("Nothing has been read yet")).to_be_hidden()
    expect(page.get_by_text("straight to the store")).to_be_visible()
    expect(page.get_by_text("Some prices are guessed")).to_be_visible()
    expect(page.get_by_text("A model, not a measurement")).to_be_visible()
    expect(page.get_by_role("img", name="Modelled hit rate: 100% at the present 64 MiB")).to_be_visible()
    expect(page.locator("#tiers")).to_contain_text(re.compile("of 64 MiB.*Diskoff"))
    expect(page.get_by_role("img", name=re.compile("bytes by tier: RAM 75%, Disk 0%"))).to_be_visible()
    page.get_by_role("radio", name="Reads").check()
    expect(page.get_by_role("img", name=re.compile("reads by tier: RAM 75%"))).to_be_visible()

    page.get_by_role("button", name="Pause").press("Enter")
    expect(page.get_by_role("status")).to_have_text("Paused")
    node.stop()
    page.get_by_role("button", name="Resume").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("tiercache status")
    expect(row(page, "resnet")).to_be_visible()


@pytest.mark.slow
def test_names_stay_text_and_every_look_is_readable(page, node, store, prefix, cli):
    folder = f"{prefix}{MARKUP}{'long' * 40}/"
    put_files(store, folder, 3)
    assert cli("warm", folder, "--job", MARKUP).code == 0
    report_waits(node, MARKUP, 10.0, store=5.0)
    page.goto(url_of(node))
    for section in ("#jobs", "#datasets", "#warmings"):
        expect(page.locator(section)).to_contain_text(MARKUP)
    assert page.locator("main img, main b").count() == 0

    backgrounds = set()
    for scheme, width in (("light", 1280), ("dark", 880), ("light", 320)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        eventually(lambda: page.evaluate("() => document.documentElement.scrollWidth <= window.innerWidth"))
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
        backgrounds.add(page.evaluate("() => getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
