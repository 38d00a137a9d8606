"""Runs a page's examples, in order, as one script in an empty directory.

CONTRIBUTING.md lists the kinds of block. Those marked `python slurm` or `python engine` replace
the plain ones in the tests that have a cluster or an engine.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from repository import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELLS = ("sh", "console")

# The commands that cannot run in an empty directory and exit, with the test that covers each.
COVERED_ELSEWHERE = {
    "dagster dev": "test_dagster_dev.py::test_a_new_project_loads_in_the_ui",
    "make ui": "test_dagster_dev.py::test_a_param_changed_in_the_launchpad_shows_on_the_assets_page",
    "make demo": "test_weather.py::test_the_demo_prints_the_months_and_shares_the_cache_with_a_script",
    "make test": ".ci/run",
    "make bench": "benchmarks/__main__.py",  # Timings, with a peer to install. No test runs these.
    "make survey": "test_survey.py::test_every_case_is_correct_at_minimal_size",
    ".venv/bin/python -m benchmarks": "benchmarks/__main__.py",
    "sudo apt-get install hmmer": "scripts/setup-slurm.sh",
    "artisan serve": "test_service_access.py::test_the_server_listens_on_loopback_only",
    "artisan engines install": "scripts/setup-engines.sh",
    "artisan curate summarise.yaml": (
        "test_model_steps.py::test_no_completed_request_is_resent_after_sigkill_of_two_workers"
    ),
    "pip install acme-ops": "plugin_packages.py",  # An invented package. The tests build their own.
    "artisan operators allow acme-ops": "test_service_commands.py::test_revoking_and_allowing",
    "artisan operators revoke acme-ops": "test_service_commands.py::test_revoking_and_allowing",
}

_BLOCK = re.compile(
    r'^```(?P<kind>[\w ]*?)(?: title="(?P<file>.+?)")?\n(?P<code>(?s:.*?))^```\n'
    r"(?:\n```text\n(?P<printed>(?s:.*?))^```$)?",
    re.M,
)
_VARYING = re.compile(r"_\d{8}_\d{6}_[0-9a-f]{8}|(?<=code )[0-9a-f]{12}")  # By run, or by Python.
_END = "\x1e"


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def parametrize_pages_with(*kinds):
    return parametrize_pages(
        [page for page in PAGES if any(block["kind"] in kinds for block in find_blocks(page))]
    )


def find_blocks(page):
    return list(_BLOCK.finditer(page.read_text()))


def parse_commands(block):
    """Return a shell block's commands, each with what it must print, or None."""
    if block["kind"] == "sh":
        return [(line, None) for line in block["code"].splitlines() if line]
    return [tuple(part.split("\n", 1)) for part in re.split(r"^\$ ", block["code"], flags=re.M)[1:]]


def _convert_block(block, kind):
    """Return a block as Python, with what that must print."""
    if block["file"]:
        yield f"_Path({block['file']!r}).write_text({block['code']!r})", None
    elif block["kind"] == kind:
        yield block["code"].rstrip(), block["printed"]
    elif block["kind"] in SHELLS and kind == "python":
        pairs = [
            pair
            for pair in parse_commands(block)
            if not pair[0].startswith(tuple(COVERED_ELSEWHERE))
        ]
        if block["kind"] == "sh":  # One shell, so that `cd` lasts. -e alone lets `a && b` fail.
            pairs = [("\n".join(f"{{ {line}\n}} || exit" for line, _ in pairs), None)]
        for command, printed in pairs:
            yield f"_run(['bash', '-c', {command!r}], check=True)", printed


def run_examples(page, kind, tmp_path):
    text, expected = page.read_text(), []
    lines = ["from pathlib import Path as _Path; from subprocess import run as _run"]
    for block in find_blocks(page):  # Padded, so that a traceback has the page's line numbers.
        lines += [""] * (text.count("\n", 0, block.start("code")) - len(lines))
        for code, printed in _convert_block(block, kind):
            lines += [*code.splitlines(), f"print(end={_END!r}, flush=True)"]
            expected.append(printed)
    script, directory = tmp_path / f"{page.stem}_page.py", tmp_path / "empty"
    script.write_text("\n".join(lines))
    directory.mkdir()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    completed = subprocess.run(
        [sys.executable, script],
        cwd=directory,
        env=os.environ | {"PATH": path, "ARTISAN_STORE": ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )

    assert completed.returncode == 0, completed.stdout[-2000:] + completed.stderr
    outputs = completed.stdout.replace(str(directory), "/project").split(_END)[:-1]
    for expected_output, printed in zip(expected, outputs, strict=True):
        if expected_output is not None:
            actual_output = _VARYING.sub("", printed).strip()
            assert actual_output == _VARYING.sub("", expected_output).strip(), (
                f"It printed:\n{printed}"
            )
