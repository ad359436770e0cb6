"""Lesson 01 as a learner meets it: in real JupyterLab, in a real browser."""

import os
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
import pytest
from places import ROOT

from trainlib.core.checkpoints import Checkpoints
from trainlib.core.files import read_json
from trainlib.core.reporting import read_log

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
# A run that no machine finishes before the test interrupts it.
PARAMETERS = {"preset": "smoke", "teach": False, "device": "cpu", "save_dir": "run"}
PARAMETERS |= {"total_steps": 10_000_000}


def until(what, condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(0.25)
    return found


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        given = os.environ.get("CHROMIUM")
        places = [given] if given else [*BROWSERS, playwright.chromium.executable_path]
        program = next(filter(None, map(shutil.which, places)), None)
        if not program:
            pytest.fail(
                "This test needs Chromium. Install your system's package, run `playwright install "
                "chromium`, or set CHROMIUM to the path of Chrome or Chromium.",
                pytrace=False,
            )
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=program, args=quiet)
        page = browser.new_page(viewport={"width": 1200, "height": 900})
        page.set_default_timeout(180_000)
        yield page
        browser.close()


@pytest.fixture
def lab(tmp_path, tmp_path_factory):
    """The address of a JupyterLab on loopback that serves tmp_path, and its token."""
    home, token = tmp_path_factory.mktemp("jupyter"), secrets.token_hex()
    env = os.environ | {f"JUPYTER_{n}_DIR": str(home) for n in ("CONFIG", "DATA", "RUNTIME")}
    # As after a fresh install, no module is compiled yet and matplotlib has no list of fonts.
    env |= {"PYTHONPYCACHEPREFIX": str(home / "compiled"), "MPLCONFIGDIR": str(home / "matplotlib")}
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    server = subprocess.Popen(command, cwd=tmp_path, env=env | {"JUPYTER_TOKEN": token})
    try:
        until("JupyterLab to start", lambda: any(home.glob("jpserver-*-open.html")))
        yield f"http://127.0.0.1:{read_json(next(home.glob('jpserver-*.json')))['port']}", token
    finally:
        server.terminate()
        server.wait(60)


def copy_lesson(target, parameters):
    notebook = nbformat.read(ROOT / "nbs/01_training_loop.ipynb", 4)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = []
            cell.execution_count = None
        if "parameters" in cell.metadata.get("tags", []):
            cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    nbformat.write(notebook, target)


def choose(page, menu, item):
    page.click(f".lm-MenuBar-itemLabel:text-is('{menu}')")
    page.click(f".lm-Menu-itemLabel:text-is('{item}')")


def train_and_interrupt(page, run):
    """Run all cells, watch the plot move, and press stop. Returns the losses logged so far."""
    log = run / "train_log.csv"
    size = log.stat().st_size if log.exists() else 1000  # more than the header
    choose(page, "Run", "Run All Cells")
    until("training to start", lambda: log.exists() and log.stat().st_size > size)

    running = page.locator(".jp-CodeCell:has(.jp-InputPrompt:text-is('[*]:'))").first
    running.scroll_into_view_if_needed()
    plot = running.locator(".jp-RenderedImage img")
    seen = {plot.get_attribute("src")}
    until("three more plots", lambda: seen.add(plot.get_attribute("src")) or len(seen) > 3, 10)
    assert plot.count() == 1 and plot.is_visible()

    choose(page, "Kernel", "Interrupt Kernel")
    page.locator(".jp-OutputArea-output", has_text="Stopped:").wait_for(state="attached")
    logged = read_log(log)
    assert logged["step"] == list(range(1, Checkpoints(run).last() + 1))
    return logged["batch_loss"]


@pytest.mark.slow
def test_lesson_01_plots_live_stops_and_continues(page, lab, tmp_path):
    (address, token), run = lab, tmp_path / "run"
    copy_lesson(tmp_path / "lesson.ipynb", PARAMETERS)
    page.goto(f"{address}/lab/tree/lesson.ipynb?token={token}")
    page.locator(".jp-StatusBar-TextItem", has_text="| Idle").wait_for()

    before = train_and_interrupt(page, run)
    after = train_and_interrupt(page, run)
    assert len(after) > len(before) and after[: len(before)] == before
    outputs = "\n".join(page.locator(".jp-OutputArea-output").all_text_contents())
    assert f"continuing from step {len(before)}" in outputs.replace(",", "")


@pytest.mark.slow
def test_lesson_01_runs_whole_with_no_warning(page, lab, tmp_path):
    (address, token), file = lab, tmp_path / "lesson.ipynb"
    copy_lesson(file, {"device": "cpu"})
    page.goto(f"{address}/lab/tree/lesson.ipynb?token={token}")
    page.locator(".jp-StatusBar-TextItem", has_text="| Idle").wait_for()
    assert not page.get_by_text("save_dir = None").is_visible()  # the settings are folded
    choose(page, "Run", "Run All Cells")

    def finished():
        page.keyboard.press("Control+s")
        time.sleep(2)
        cells = [cell for cell in nbformat.read(file, 4).cells if cell.cell_type == "code"]
        outputs = [output for cell in cells for output in cell.outputs]
        assert [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"] == []
        return cells[-1].execution_count and outputs

    assert until("the last cell", finished, 600)[-1].text.startswith("Not answered yet")
