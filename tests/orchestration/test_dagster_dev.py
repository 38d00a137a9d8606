"""Runs `dagster dev`: the UI in Chromium, and the daemon."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import dagster as dg
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from polling import wait_until
from repository import ROOT, build_python_path

from artisan_dagster.cli.main import main

NO_PROXY_OPENER = build_opener(ProxyHandler({}))
wait_for_server = partial(wait_until, timeout=120, interval=0.1)

pytestmark = pytest.mark.slow


@contextmanager
def start_program(program, *arguments, home, directory):
    """Start a Dagster program, and kill its process tree on exit."""
    path = build_python_path(__file__)
    with (home / "server.log").open("w") as log:
        server = psutil.Popen(
            [Path(sys.executable).with_name(program), *arguments],
            cwd=directory,
            env=os.environ | {"DAGSTER_HOME": str(home), "PYTHONPATH": path},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield server
    finally:
        process_tree = [server, *server.children(recursive=True)]
        for process in process_tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(process_tree, timeout=2)
        print((home / "server.log").read_text()[-5000:])


@contextmanager
def start_dagster_dev(home, directory):
    """Serve the project in `directory`, and yield the base URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    arguments = ("dev", "-h", "127.0.0.1", "-p", port)
    with start_program("dagster", *arguments, home=home, directory=directory) as server:

        def request_server_info():
            assert server.poll() is None
            with suppress(OSError):
                return NO_PROXY_OPENER.open(f"{address}/server_info", timeout=5)

        address = f"http://127.0.0.1:{port}"
        wait_for_server(request_server_info).close()
        yield address


@pytest.fixture
def ui(home, tmp_path):
    """Serve a temporary copy of the project, so that the store is isolated. Yield the base URL."""
    shutil.copytree(ROOT / "operators", tmp_path / "operators")
    for name in ("definitions.py", "workspace.yaml"):
        shutil.copy(ROOT / name, tmp_path)
    with start_dagster_dev(home, tmp_path) as address:
        yield address


def test_a_new_project_loads_in_the_ui(home, tmp_path):
    assert main(["init", str(tmp_path / "project")]) == 0
    query = urlencode({"query": "{assetNodes {assetKey {path} jobNames}}"})
    with (
        start_dagster_dev(home, tmp_path / "project") as address,
        NO_PROXY_OPENER.open(f"{address}/graphql?{query}", timeout=60) as response,
    ):
        assets = json.load(response)["data"]["assetNodes"]
    steps = {asset["assetKey"]["path"][1] for asset in assets if "screen" in asset["jobNames"]}
    assert steps == {"ingest", "score", "keep"}


@pytest.fixture
def page(tmp_path):
    chromium = shutil.which("chromium")
    assert chromium, "Chromium is not on PATH. `make test-all` installs it."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--no-sandbox", "--disable-background-networking"]
        )
        opened = browser.new_page(viewport={"width": 1440, "height": 1200})
        opened.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        yield opened
        opened.screenshot(path=tmp_path / "last.png")
        browser.close()


@pytest.mark.browser
def test_a_param_changed_in_the_launchpad_shows_on_the_assets_page(ui, page, instance, tmp_path):
    page.goto(f"{ui}/locations/artisan_dagster/jobs/wettest_months")
    page.get_by_role("button", name="Materialize all").click(modifiers=["Shift"])
    editor = page.get_by_role("dialog").locator(".CodeMirror").first
    expect(editor).to_contain_text("wettest_months__ingest")
    config_text = editor.evaluate("element => element.CodeMirror.getValue()")
    assert "wet_day_mm: 1" in config_text and "value: 200" in config_text
    changed = re.sub("wet_day_mm: .*", "wet_day_mm: 2.5", config_text)
    with page.expect_response(lambda checked: "mm: 2.5" in (checked.request.post_data or "")):
        editor.evaluate("(element, text) => element.CodeMirror.setValue(text)", changed)
    page.screenshot(path=tmp_path / "launchpad.png")
    page.get_by_role("dialog").get_by_role("button", name="Materialize").click()

    (run,) = wait_for_server(instance.get_runs)
    page.goto(f"{ui}/runs/{run.run_id}")
    expect(page.get_by_text("Success", exact=True).first).to_be_visible()
    page.screenshot(path=tmp_path / "run.png")

    page.goto(f"{ui}/assets/wettest_months/summarise/summary?view=events")
    for text in ("succeeded: 48 items, 48 executed", "summarise_month", "first run of this step"):
        expect(page.get_by_text(text).first).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="wet_day_mm").last).to_contain_text("2.5")
    expect(page.get_by_text("ingest / data", exact=True)).to_be_visible()
    assert page.get_by_alt_text("Histogram").first.evaluate("image => image.naturalWidth") > 0


WATCHING = """
from functools import partial
import dagster as dg
from dagster_samples import AddRepeatedly, screen
from artisan_dagster import build_asset_job, build_definitions, build_file_sensor, build_schedule

watched = partial(screen, directory="items")
timed = build_asset_job(AddRepeatedly, {"data": "items/a.csv"}, delta_root="other", name="timed")
sensor = build_file_sensor(
    watched, settle_seconds=0, minimum_interval_seconds=1,
    default_status=dg.DefaultSensorStatus.RUNNING,
)
schedule = build_schedule(timed, "* * * * *", default_status=dg.DefaultScheduleStatus.RUNNING)
defs = dg.Definitions.merge(
    build_definitions(watched, delta_root="delta"),
    dg.Definitions(jobs=[timed], sensors=[sensor], schedules=[schedule]),
)
"""


def test_the_daemon_runs_one_item_for_one_new_file_and_keeps_a_schedule(
    home, instance, tmp_path, items, write_items
):
    def get_runs_if_succeeded(job_name, count):
        runs = instance.get_runs(dg.RunsFilter(job_name=job_name))
        assert not any(run.is_failure for run in runs)
        return runs if sum(run.is_success for run in runs) >= count else None

    (tmp_path / "watching.py").write_text(WATCHING)
    with start_program("dagster-daemon", "run", "-f", "watching.py", home=home, directory=tmp_path):
        wait_for_server(lambda: get_runs_if_succeeded("screen", 1))
        write_items(d=4)
        wait_for_server(lambda: get_runs_if_succeeded("screen", 2))
        scheduled = wait_for_server(lambda: get_runs_if_succeeded("timed", 1))
        assert len(get_runs_if_succeeded("screen", 2)) == 2
    assert scheduled[0].tags["dagster/schedule_name"] == "timed_schedule"
    event = instance.get_latest_materialization_event(dg.AssetKey(["screen", "add", "data"]))
    summary = event.asset_materialization.metadata["summary"].value
    assert summary == "succeeded: 4 items, 1 executed, 3 cached"
