"""Fixtures: a Dagster instance with the project's dagster.yaml, and input items."""

import shutil

import dagster as dg
import pytest
from repository import ROOT


@pytest.fixture
def home(tmp_path):
    (directory := tmp_path / "home").mkdir()
    shutil.copy(ROOT / "dagster.yaml", directory)
    return directory


@pytest.fixture
def instance(home):
    with dg.DagsterInstance.from_config(str(home)) as opened:
        yield opened


@pytest.fixture
def items(write_items):
    """The directory of items a, b and c, with the values 1, 2 and 3."""
    return write_items(a=1, b=2, c=3)[0].parent
