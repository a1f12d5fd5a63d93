"""The page of verify --report, in headless Chromium."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from playwright.sync_api import sync_playwright

import dscheckpoint
from cli.program import USAGE
from foreign.support import flip

HOSTILE = "<img src=x onerror=alert(1)>'\"&amp; $(touch ran)"


@pytest.fixture
def volume(cli):
    noise = np.random.default_rng(0).random
    with dscheckpoint.Manager("data/run", keep_last=9) as run:
        for step in range(100, 900, 100):
            run.save(step, {HOSTILE: noise(step * 500) * (np.inf if step >= 600 else 1)})
    dscheckpoint.save(
        {HOSTILE: noise(1 << 20)}, Path("data", HOSTILE), parity="2%", compress="none"
    )
    (shard,) = Path("data", HOSTILE).glob("*.shard")
    flip(shard, shard.stat().st_size * 4 // 5)
    safetensors.numpy.save_file({"w": noise(9)}, "data/bare.safetensors")
    Path("data/model.onnx").touch()
    assert cli.run("verify", "--recursive", "--nonfinite", "data", "--report", "a.html").returncode


@pytest.fixture
def page(volume):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, events = browser.new_page(viewport={"width": 1150, "height": 800}), []
        for kind in ("request", "dialog", "pageerror", "console"):
            page.on(kind, lambda event: events.append(event))
        page.goto(Path("a.html").resolve().as_uri())
        yield page
        assert len(events) == 1, events  # the request for the page itself
        browser.close()


def column(page, number):
    return page.locator(f"tbody td:nth-child({number})").all_inner_texts()


def test_the_page_shows_what_was_found_and_names_stay_text(page, tmp_path):
    page.screenshot(path=tmp_path / "report.png", full_page=True)
    counts = ["5 ok", "1 structure only", "1 not checked", "3 flagged", "1 damaged"]
    assert page.locator("#summary li").all_inner_texts() == counts
    assert f"data/{HOSTILE}" in column(page, 1) and page.locator("img").count() == 0
    assert page.locator(".chart rect").count() == 8
    assert page.locator(".run strong").inner_text() == "600"
    whole, mark = (page.locator(each).bounding_box() for each in (".map", ".map rect"))
    assert mark["x"] < whole["x"] + 0.8 * whole["width"] < mark["x"] + mark["width"]
    assert mark["width"] < whole["width"] / 6


def test_a_click_sorts_by_the_value_and_not_by_its_text(page):
    page.get_by_role("button", name="Size").click()
    assert column(page, 1)[:3] == [
        "data/model.onnx",
        "data/bare.safetensors",
        "data/run/step-00000100",  # 400 KiB, which as text would follow 1.15 MiB
    ]
    page.get_by_role("button", name="Size").click()
    assert column(page, 1)[0] == f"data/{HOSTILE}"


def test_the_command_on_the_page_mends_it(page, cli_binary):
    command = page.locator("pre").inner_text()
    subprocess.run(
        ["bash", "-c", command],
        env={"PATH": str(cli_binary.parent)},
        executable="/bin/bash",
        check=True,
    )
    assert dscheckpoint.verify(Path("data", HOSTILE)) and not Path("ran").exists()


def test_a_report_replaces_only_an_earlier_one(volume, cli):
    cli.ok("verify", "data/bare.safetensors", "--report", "a.html")
    assert "step-" not in Path("a.html").read_text()
    cli.fails(USAGE, "verify", "data", "--report", "data/bare.safetensors")
    cli.ok("verify", "data/bare.safetensors")
