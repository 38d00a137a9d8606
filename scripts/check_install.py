"""Checks that the package installs and runs from the wheel, and from a git URL of the last commit."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "artisan_dagster"


def run_command(*command: str | Path, cwd: Path = ROOT) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=cwd, env=environment, check=True)


def run_uv(*arguments: str | Path) -> None:
    run_command(sys.executable, "-m", "uv", "--quiet", *arguments)


def check_wheel_contents(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        if not any(name.endswith("/licenses/LICENSE") for name in archive.namelist()):
            sys.exit("The wheel is missing LICENSE.")
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    if unexpected := sorted(name for name in names if not name.startswith(f"{PACKAGE}/")):
        sys.exit(f"The wheel must contain only {PACKAGE}, but also contains {unexpected}.")
    tracked = subprocess.check_output(["git", "ls-files", PACKAGE], cwd=ROOT, text=True)
    if missing := set(tracked.splitlines()) - names:
        sys.exit(f"The wheel is missing {sorted(missing)}.")
    print(f"{wheel.name} contains {len(names)} files, all in {PACKAGE}.", flush=True)


def check_installation(requirement: str | Path, directory: Path) -> None:
    print(f"Installing {requirement}", flush=True)
    python = directory / "venv/bin/python"
    run_uv("venv", "--python", sys.executable, directory / "venv")
    run_uv("pip", "install", "--python", python, "--constraint", "constraints.txt", requirement)
    for script in ("installed_pipeline.py", "installed_commands.py"):
        run_command(python, shutil.copy(ROOT / "scripts" / script, directory), cwd=directory)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="check-install-") as name:
        directory = Path(name)
        run_uv("build", "--out-dir", directory / "dist")  # The wheel is built from the sdist.
        (wheel,) = (directory / "dist").glob("*.whl")
        check_wheel_contents(wheel)
        check_installation(wheel, directory / "wheel")
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
        check_installation(f"git+{ROOT.as_uri()}@{commit}", directory / "git")


if __name__ == "__main__":
    main()
