"""Builds plugins as wheels, and pip-installs them outside the test environment."""

import importlib
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager

import pytest

PREAMBLE = """
import os, sys, time
import pyarrow.compute as pc
from artisan_dagster.rows.api.row_operator import OperatorResult, RowOperator
from artisan_dagster.rows.api.manifest import OperatorManifest

with open(MARKER, "a") as marker:
    print(os.getpid(), file=marker)

def build_manifest(name, **fields):
    return OperatorManifest(
        **{"name": name, "version": "1", "kind": "filter", "provider": PROVIDER, **fields}
    )

class Keep(RowOperator):
    def __init__(self, name, **fields):
        self.manifest = build_manifest(name, **fields)

    def run(self, batch, params, ctx):
        return OperatorResult(None)
"""

SHOUT_SOURCE = """
class Shout(RowOperator):
    manifest = build_manifest("acme_shout", kind="mapper", description="Writes text in capitals.")

    def run(self, batch, params, ctx):
        uppercase = pc.binary_join_element_wise(
            pc.utf8_upper(batch["text"]).cast("string"), "!" * int(float(VERSION)), ""
        )
        rows = batch.set_column(batch.column_names.index("text"), "text", uppercase)
        events = ctx.change(batch, "shouted", "Written in capitals.", statistic_name="case")
        return OperatorResult(rows, [events])

def operators():
    return [Shout()]
"""


def to_module_name(name):
    return name.replace("-", "_")


class PluginSite:
    def __init__(self, root):
        self.root, self.site_packages, self.marker = root, root / "site-packages", root / "imported"
        self.site_packages.mkdir(parents=True)

    @contextmanager
    def add_to_path(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(self.site_packages)
            patch.setenv("PYTHONPATH", str(self.site_packages), prepend=os.pathsep)
            yield self

    def get_importer_pids(self):
        """Return the ids of the processes that have imported any of the plugins."""
        return set(map(int, self.marker.read_text().split())) if self.marker.exists() else set()

    def _build_wheel(self, name, version, source):
        module, entry_point = to_module_name(name), name.partition("-")[0]
        info = f"{module}-{version}.dist-info"
        constants = (
            f"MARKER, PROVIDER, VERSION = {str(self.marker)!r}, 'plugin:{name}', {version!r}"
        )
        files = {
            f"{module}/__init__.py": constants + PREAMBLE + (source or SHOUT_SOURCE),
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            "Summary: Operators for a test\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": "[artisan_dagster.operators]\n"
            f"{entry_point} = {module}:operators\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        path = self.root / f"{module}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for member, text in files.items():
                wheel.writestr(member, text)
        return path

    def install(self, name="acme-ops", version="1.0", source=None):
        self.install_all({name: source}, version)

    def install_all(self, sources, version="1.0"):
        for name in sources:  # With --target, pip does not remove an older version's metadata.
            self.uninstall(name)
        wheels = [self._build_wheel(name, version, source) for name, source in sources.items()]
        pip = [sys.executable, "-m", "pip", "install", "--no-index", "--disable-pip-version-check"]
        subprocess.run(
            [*pip, "--target", self.site_packages, *wheels], check=True, capture_output=True
        )
        importlib.invalidate_caches()

    def uninstall(self, name="acme-ops"):
        module = to_module_name(name)
        for directory in [
            *self.site_packages.glob(module),
            *self.site_packages.glob(f"{module}-*.dist-info"),
        ]:
            shutil.rmtree(directory)
