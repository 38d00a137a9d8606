"""The manual's examples run, its links resolve, and its lists are complete."""

import re
import tomllib

import pytest
from doc_examples import (
    COVERED_ELSEWHERE,
    PAGES,
    ROOT,
    SHELLS,
    find_blocks,
    parametrize_pages,
    parametrize_pages_with,
    parse_commands,
    run_examples,
)

import artisan_dagster
from artisan_dagster.cli.main import COMMANDS
from artisan_dagster.rows.operators.engines.environments import ENGINES

FENCED = re.compile(r"^ *```.*?^ *```$", re.M | re.S)
LINK = re.compile(r"\]\((?![a-z]+:)([^)#\s]*)(?:#([^)\s]*))?\)")
RUN = {"python", "python slurm", "python engine", *SHELLS}
SHOWN = {"text", "json", "toml", "yaml"}


@pytest.mark.slow
@parametrize_pages_with("python", *SHELLS)
def test_the_examples_run(page, tmp_path):
    run_examples(page, "python", tmp_path)


@parametrize_pages(PAGES)
def test_every_fenced_block_has_a_known_kind(page):
    found = find_blocks(page)
    assert {block["kind"] for block in found} <= RUN | SHOWN
    fences = 2 * sum(1 + (block["printed"] is not None) for block in found)
    assert fences == len(re.findall(r"^ *```", page.read_text(), re.M)), "One is indented or open."


def test_each_skipped_command_is_shown_and_covered_by_another_test():
    shell = [block for page in PAGES for block in find_blocks(page) if block["kind"] in SHELLS]
    shown_commands = [command for block in shell for command, _ in parse_commands(block)]
    for start, covering_test in COVERED_ELSEWHERE.items():
        assert any(command.startswith(start) for command in shown_commands), start
        name, _, test = covering_test.partition("::")
        (file,) = [ROOT / name] if "/" in name else (ROOT / "tests").rglob(name)
        assert file.is_file() and (not test or f"def {test}(" in file.read_text()), covering_test


def find_anchors(page):
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@parametrize_pages(PAGES)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))
    for path, anchor in LINK.findall(prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} does not exist"
        if anchor and target.suffix == ".md":
            assert anchor in find_anchors(target), f"{target.name} has no heading {anchor!r}"


def find_matches(pattern, page):
    return re.findall(pattern, (ROOT / page).read_text(), re.M)


def test_the_readme_lists_every_page():
    pages = [path.name for path in (ROOT / "docs").iterdir() if path.suffix in (".md", ".ipynb")]
    assert sorted(find_matches(r"^\| \[.+?\]\(docs/(.+?)\)", "README.md")) == sorted(pages)


def test_the_reference_has_a_line_for_each_public_name():
    names = find_matches(r"^\| \[`(\w+)`\]\(", "docs/reference.md")
    assert sorted(names) == sorted(artisan_dagster.__all__)


def test_the_reference_lists_every_environment_variable():
    sources = (ROOT / "artisan_dagster").rglob("*.py")
    read = {name for source in sources for name in find_matches(r'"(ARTISAN_\w+)"', source)}
    read |= {engine.environment_variable for engine in ENGINES.values()}
    assert set(find_matches(r"`(ARTISAN_\w+)`", "docs/reference.md")) == read


def test_the_cli_page_lists_every_command():
    assert set(find_matches(r"^\| `(\w+)[ `]", "docs/cli.md")) == set(COMMANDS)


def test_the_architecture_lists_the_layers_in_import_order():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = " | ".join(reversed(contracts["contracts"][0]["layers"])).split(" | ")
    assert find_matches(r"^\| `(\w+)/` \|", "docs/architecture.md") == layers


def test_every_path_in_the_architecture_exists():
    paths = find_matches(r"`(\w+/[\w/]+(?:\.py|/))`", "docs/architecture.md")
    assert (
        paths and [path for path in paths if not (ROOT / "artisan_dagster" / path).exists()] == []
    )
