"""Directories for tutorials and experiments."""

import inspect
import shutil
from dataclasses import dataclass
from pathlib import Path

from artisan_dagster.core.errors import InputError


@dataclass(frozen=True)
class TutorialEnv:
    """The directories to pass to `PipelineManager.create`."""

    runs_dir: Path
    delta_root: Path
    staging_root: Path
    working_root: Path


def tutorial_setup(
    name: str, *, base_dir: str | Path | None = None, clean: bool = True
) -> TutorialEnv:
    """Create the directory `runs/<name>` in `base_dir`. With `clean`, delete its contents first.

    `base_dir` defaults to the calling file's directory, or in a notebook the current directory.
    """
    if (
        not name
        or Path(name).is_absolute()
        or {"..", "."} & {name, *Path(name).parts}
        or not Path(name).parts
    ):
        raise InputError(f"name must be a directory inside runs/, not {name!r}.")
    caller = inspect.stack(context=0)[1].frame.f_globals.get("__file__")
    runs_dir = Path(base_dir or (Path(caller).parent if caller else ".")).resolve() / "runs" / name
    if clean and runs_dir.exists():
        shutil.rmtree(runs_dir)
    env = TutorialEnv(runs_dir, runs_dir / "delta", runs_dir / "staging", runs_dir / "working")
    for directory in (env.delta_root, env.staging_root, env.working_root):
        directory.mkdir(parents=True, exist_ok=True)
    return env
