"""Runs an engine with an audit hook that logs each network connection and subprocess."""

import shutil
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from artisan_dagster.rows.operators.engines import processes
from artisan_dagster.rows.operators.engines.environments import ENGINES

_AUDIT_HOOK_SOURCE = """
import sys

open({log!r}, "a").close()

def audit_event(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        target = arguments[1][0]
    elif event in ("socket.getaddrinfo", "subprocess.Popen", "os.system", "os.posix_spawn"):
        target = arguments[0]
    else:
        return
    with open({log!r}, "a") as log:
        print(target, file=log)
    if target != "127.0.0.1":
        raise OSError("blocked by the audit hook")

sys.addaudithook(audit_event)
"""


@contextmanager
def audit_engine(engine, directory):
    """Yield a set that receives the logged targets on exit. All but 127.0.0.1 are also blocked."""
    audited_engine = replace(
        engine, directory=shutil.copytree(engine.directory, directory / "engine")
    )
    adapter, log, targets = (
        audited_engine.directory / "adapter.py",
        directory / "targets.log",
        set(),
    )
    adapter.write_text(_AUDIT_HOOK_SOURCE.format(log=str(log)) + adapter.read_text())
    with patch.dict(ENGINES, {engine.name: audited_engine}):
        try:
            yield targets
        finally:
            processes.stop_idle_processes(audited_engine)
    targets.update(log.read_text().splitlines())
