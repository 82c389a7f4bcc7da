"""Reports in a real browser."""

import os
import shutil
from collections import OrderedDict

import numpy as np
import pytest
import soundfile
from playwright.sync_api import sync_playwright
from torch import nn

import alma
from alma.report.pages import write_report
from tests.support import ROOT, save_pictures, table_of

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


def opened(browser, report, width=1200):
    """Open a report, and check that it is whole, silent, offline and as wide as the window."""
    page, trouble, requests = browser.new_page(viewport={"width": width, "height": 800}), [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    assert not trouble and requests == [report.as_uri()]
    assert page.evaluate("[...document.images].every(i => i.complete && i.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.slow
def test_the_demos_report_shows_the_verdict_and_every_picture(browser, cli, tmp_path):
    code, out, _ = cli("demo", "--out", tmp_path)
    assert code == 0
    for width in (1200, 360):
        page = opened(browser, tmp_path / "report.html", width)
        verdict = page.locator("#verdict").inner_text()
        assert verdict.startswith("A change of 8/255 takes the output from") and verdict in out
        assert page.locator("img:visible").count() == 3 + 4 * 6
        assert page.locator("#next pre").bounding_box()["y"] < 760
        assert page.locator("#doubt").count() == 0


@pytest.mark.slow
def test_file_and_layer_names_stay_text(browser, vae, images, tmp_path):
    names = ["<img src=x onerror=alert(1)>.png", "=1+1.png"]
    layer = r"<script>alert(1)</script>$\frac$"
    parts = {"encoder": vae.encoder, layer: vae.fc1, "wide": vae.fc3, "decoder": vae.decoder}
    folder = save_pictures(images[:2], tmp_path / "odd", names)
    report = alma.audit(nn.Sequential(OrderedDict(parts)), folder, steps=3).save(tmp_path / "run")
    page = opened(browser, report)
    assert all(name in page.locator("body").text_content() for name in [*names, layer])
    assert page.locator("script, img[src=x]").count() == 0


@pytest.mark.slow
def test_the_detectors_first_screen_names_the_incidents_at_risk(browser, cli, tmp_path):
    assert cli("demo", "--kind", "detector", "--out", tmp_path)[0] == 0
    rows = [row for row in table_of(tmp_path) if (row["eps"], row["already"]) == ("0.2", "0")]
    hidden = [row["name"] for row in rows if row["succeeded"] == "1"]
    assert 0 < len(hidden) < len(rows)
    for width in (1200, 360):
        page = opened(browser, tmp_path / "report.html", width)
        verdict, at_risk = page.locator("#verdict"), page.locator("#at-risk")
        assert f"{len(hidden)} of {len(rows)} incidents can be hidden" in verdict.inner_text()
        assert f"At risk: {', '.join(hidden)}." in at_risk.inner_text()
        assert " min)" in at_risk.inner_text()
        assert at_risk.bounding_box()["y"] + at_risk.bounding_box()["height"] < 600
        assert "flow_m3_h" in page.locator("#columns").inner_text()


@pytest.mark.slow
def test_the_browser_can_play_each_sound(browser, tmp_path):
    (tmp_path / "sounds").mkdir()
    soundfile.write(tmp_path / "sounds/a.wav", 0.5 * np.sin(np.arange(2000) / 5), 8000)
    audit = alma.audit(nn.Conv1d(1, 1, 1), tmp_path / "sounds", 0.01, steps=2)
    page = opened(browser, audit.save(tmp_path / "run"), 360)
    lengths = "() => [...document.querySelectorAll('audio')].map(sound => sound.duration)"
    for _ in range(100):
        if not np.isnan(page.evaluate(lengths)).any():
            break
        page.wait_for_timeout(100)
    assert page.evaluate(lengths) == [0.25] * 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["compare", "defend"])
def test_the_other_reports_fit_a_phone(browser, tmp_path, kind):
    run = shutil.copytree(ROOT / "tests" / "samples" / f"{kind}-format-1", tmp_path / "run")
    page = opened(browser, write_report(run), 360)
    assert page.locator("#verdict").is_visible() and page.locator("img:visible").count() >= 4
