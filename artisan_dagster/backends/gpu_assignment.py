"""Assigns this machine's GPUs to local workers."""

import os
import shutil
import subprocess

from artisan_dagster.operations.environments import GPU_DEVICES_VARIABLE


def build_device_groups(size: int) -> list[str]:
    """Split the visible GPUs into groups of `size`, each a value for CUDA_VISIBLE_DEVICES."""
    devices = _list_visible_devices() if size else []
    starts = range(0, max(len(devices) - size, 0) + 1, size) if devices else ()
    return [",".join(devices[start : start + size]) for start in starts]


def _list_visible_devices() -> list[str]:
    if GPU_DEVICES_VARIABLE in os.environ:
        devices = os.environ[GPU_DEVICES_VARIABLE].replace(",", " ").split()
        return devices[: devices.index("-1")] if "-1" in devices else devices
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    process = subprocess.run(query, capture_output=True, text=True)
    return process.stdout.split() if process.returncode == 0 else []
