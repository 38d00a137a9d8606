"""Parses the Slurm time limits and option names that `ResourceConfig` validates."""

import math
import re

SlurmOptions = dict[str, str | int | bool]

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_SET_BY = {
    "mem": "resources.memory_gb",
    "time": "resources.time_limit",
    "cpus-per-task": "resources.cpus",
    "job-name": "execution.job_name",
    **dict.fromkeys(["array", "chdir", "clusters", "error", "output", "requeue"], "the backend"),
    **dict.fromkeys(["wait", "wrap"], "the backend"),
}


def parse_time_limit(time_limit: str) -> int:
    """Parse a Slurm time, such as `90`, `01:30:00` or `2-12`, rounding up to minutes as Slurm does."""
    seconds = 0
    if match := _TIME.fullmatch(time_limit):
        days, *parts = match.groups()
        units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
        seconds = int(days or 0) * 86_400
        seconds += sum(int(part or 0) * unit for part, unit in zip(parts, units, strict=True))
    if not seconds:
        raise ValueError("a time limit is above zero, as minutes, HH:MM:SS or D-HH:MM:SS")
    return math.ceil(seconds / 60)


def normalize_slurm_options(options: SlurmOptions) -> SlurmOptions:
    """Normalize option names to sbatch's spelling, and reject those that are set elsewhere."""
    normalized = {
        name.removeprefix("--").removeprefix("slurm_").replace("_", "-"): value
        for name, value in options.items()
    }
    for name in normalized:
        if not re.fullmatch("[a-z][a-z0-9-]+", name):
            raise ValueError(f"{name!r} is not the long name of an option of sbatch")
        if name in _SET_BY:
            raise ValueError(f"{name!r} is set by {_SET_BY[name]}")
    return normalized
