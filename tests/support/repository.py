"""Paths in the repository, for tests that read its files or start Python in a subprocess."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SUPPORT_DIRECTORY = ROOT / "tests" / "support"


def build_python_path(test_file):
    """Return a PYTHONPATH with the support modules, the modules beside `test_file`, and the root."""
    return os.pathsep.join(map(str, [SUPPORT_DIRECTORY, Path(test_file).parent, ROOT]))
