"""Engine definitions, and the installation and lookup of their virtual environments."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from artisan_dagster.core.errors import InputError
from artisan_dagster.core.identity import content_hash
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.storage.locks import FileLock

_INSTALL_MARKER = "artisan-engine.json"
"""Written last, so an environment without this file is an incomplete install."""

_PROBE_SCRIPT = """
import importlib.metadata as metadata, json, platform, re
packages = {}
for distribution in metadata.distributions():
    name = re.sub(r"[-_.]+", "-", distribution.metadata["Name"] or "").lower()
    packages.setdefault(name, distribution.version)
print(json.dumps({"python": ".".join(platform.python_version_tuple()[:2]), "packages": packages}))
"""


@dataclass(frozen=True)
class Engine:
    """An external library that runs row operators in a separate process and environment."""

    name: str
    provider: str
    distribution: str
    unavailable_code: str
    """The error code for an engine that is not installed, crashes or times out."""
    failed_code: str
    """The error code for an exception in the engine's adapter."""
    package: str
    """The package whose `operators` module defines the classes that the catalog refers to."""
    directory: Path
    """Contains pins.txt, adapter.py, allowlist.yaml and catalogue.json."""

    @property
    def pins_path(self) -> Path:
        return self.directory / "pins.txt"

    @property
    def version(self) -> str:
        """The library's pinned version, from which the catalog was built."""
        pinned = dict(line.split("==", 1) for line in self.pins_path.read_text().splitlines())
        return pinned[self.distribution]

    @property
    def environment_variable(self) -> str:
        """The environment variable that selects an existing virtual environment."""
        return f"ARTISAN_ENGINE_{self.name.upper()}"

    @property
    def install_directory(self) -> Path:
        """The install location. Its name includes a hash of the pins, so releases can coexist."""
        from platformdirs import user_data_path

        root = (
            os.environ.get("ARTISAN_ENGINES_DIR") or user_data_path("artisan-dagster") / "engines"
        )
        pins_hash = content_hash(self.pins_path.read_bytes())[:8]
        return Path(root).expanduser().absolute() / f"{self.name}-{self.version}-{pins_hash}"


DATAJUICER = Engine(
    name="datajuicer",
    provider="datajuicer",
    distribution="py-data-juicer",
    unavailable_code="worker_unavailable",
    failed_code="datajuicer_failed",
    package="artisan_dagster.rows.operators.datajuicer",
    directory=Path(__file__).parents[1] / "datajuicer",
)
DESIGNER = Engine(
    name="designer",
    provider="data_designer",
    distribution="data-designer",
    unavailable_code="designer_unavailable",
    failed_code="designer_failed",
    package="artisan_dagster.rows.operators.designer",
    directory=Path(__file__).parents[1] / "designer",
)
ENGINES = {engine.name: engine for engine in (DATAJUICER, DESIGNER)}


@dataclass(frozen=True)
class Environment:
    """A Python interpreter that has the engine's library at the pinned version."""

    python: Path
    digest: str
    """A hash of the Python version and every package version, for cache keys."""


def find_environment(engine: Engine) -> Environment:
    """Find the environment of `engine`, or raise `unavailable_code` with install instructions."""
    command = f"artisan engines install {engine.name}"
    details = {"engine": engine.name, "install": command}
    if configured_path := os.environ.get(engine.environment_variable):
        path = Path(configured_path).expanduser().absolute()
        try:
            return _find_external_environment(
                engine, path / "bin/python" if path.is_dir() else path
            )
        except InputError as error:
            message = (
                f"{engine.environment_variable} is {configured_path}: {error} "
                f"Correct it, or unset it and run `{command}`."
            )
            raise OperatorError(engine.unavailable_code, message, details) from error
    if environment := _find_installed_environment(engine.install_directory):
        return environment
    state = (
        "is not completely installed" if engine.install_directory.exists() else "is not installed"
    )
    raise OperatorError(
        engine.unavailable_code,
        f"The engine {engine.name} {state}. Run `{command}`, or set {engine.environment_variable} to an "
        f"environment that has {engine.distribution} {engine.version}.",
        details,
    )


def install_engine(engine: Engine, *, force: bool = False) -> bool:
    """Create the environment of `engine`. Return False if it was already installed.

    Packages come from the index that uv is configured for.
    """
    from uv import find_uv_bin

    directory = engine.install_directory
    if not force and _find_installed_environment(directory):
        return False
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f"{directory.name}.lock")) as lock:
        if not force and _find_installed_environment(directory):
            return False
        (directory / _INSTALL_MARKER).unlink(missing_ok=True)
        if directory.exists():
            shutil.rmtree(directory)
        python = directory / "bin/python"
        for arguments in (
            ["venv", "--no-project", "--python", sys.executable, str(directory)],
            ["pip", "install", "--no-deps", "--python", str(python), "-r", str(engine.pins_path)],
        ):
            # uv inherits the lock, because it keeps writing if this process is killed. It runs
            # outside the user's project, whose dependency overrides would change the pins.
            completed = subprocess.run(
                [find_uv_bin(), "--quiet", *arguments],
                cwd=directory.parent,
                pass_fds=[lock.descriptor],
                capture_output=True,
                text=True,
            )
            if completed.returncode:
                message = (
                    f"The engine {engine.name} could not be installed.\n{completed.stderr.strip()}"
                )
                raise OperatorError(engine.unavailable_code, message, {"engine": engine.name})
        partial_marker = directory / f"{_INSTALL_MARKER}.partial"
        partial_marker.write_text(_list_package_versions(engine, python))
        partial_marker.rename(directory / _INSTALL_MARKER)
    return True


def _find_installed_environment(directory: Path) -> Environment | None:
    python, marker = directory / "bin/python", directory / _INSTALL_MARKER
    # `python` is a dangling symlink if the base interpreter was removed.
    if marker.exists() and python.exists():
        return _create_environment(python, marker.read_text())
    return None


def _find_external_environment(engine: Engine, python: Path) -> Environment:
    # Installing or removing a package changes the mtime of site-packages, which invalidates the cache.
    site_directories = python.parent.parent.glob("lib/python*/site-packages")
    return _probe_environment(
        engine, python, (engine.version, *(f.stat().st_mtime_ns for f in site_directories))
    )


@lru_cache(maxsize=8)
def _probe_environment(engine: Engine, python: Path, cache_key: tuple[object, ...]) -> Environment:
    return _create_environment(python, _list_package_versions(engine, python))


def _create_environment(python: Path, versions: str) -> Environment:
    return Environment(python, content_hash(versions.encode()))


def _list_package_versions(engine: Engine, python: Path) -> str:
    """Return the Python and package versions as JSON, and check the library's. Imports no package."""
    try:
        completed = subprocess.run(
            [python, "-I", "-c", _PROBE_SCRIPT],
            env=get_inherited_variables(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=120,
        )
        versions = json.loads(completed.stdout)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise InputError(f"{python} is not a working Python interpreter.") from error
    if (version := versions["packages"].get(engine.distribution)) != engine.version:
        actual = f"{engine.distribution} {version}" if version else f"no {engine.distribution}"
        raise InputError(f"{python} has {actual}; expected version {engine.version}.")
    return json.dumps(versions, sort_keys=True)


def get_inherited_variables() -> dict[str, str]:
    """Return the only variables that an engine inherits. A cluster's Python may need them to start."""
    names = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
    return {name: os.environ[name] for name in names if name in os.environ}
