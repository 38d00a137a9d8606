"""Engine environments, processes and catalogs, tested with minimal stub engines."""

import json
import os
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
from polling import wait_until

from artisan_dagster.cli.main import main
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.operators.engines import catalogs, processes
from artisan_dagster.rows.operators.engines.environments import (
    DATAJUICER,
    ENGINES,
    Engine,
    find_environment,
    install_engine,
)
from artisan_dagster.rows.operators.engines.processes import call_adapter
from artisan_dagster.rows.registry.operator_registry import Registry

ADAPTER = """
import os, pathlib, re, signal, sys, time

def echo(table, value=None, delay=0):
    print("Libraries print.")
    time.sleep(delay)
    return table, value

def get_process_info(table):
    return None, {"pid": os.getpid(), "variables": dict(os.environ), "modules": list(sys.modules)}

def raise_error(table):
    raise KeyError("no such thing")

def exit_process(table):
    print("final output", flush=True)
    os._exit(3)

def busy_loop(table, flag):
    signal.alarm(600)  # Exit even if the test fails to kill this process.
    pathlib.Path(flag).write_text(str(os.getpid()))
    re.match("(a*)*b", "a" * 100)

def describe_operators(table, allowlist):
    schema = {"type": "object", "additionalProperties": False}
    manifests = (
        {"name": name, "version": "1", "kind": "filter", "params_schema": {**schema, "properties": params}}
        for name, params in allowlist.items()
    )
    return None, [{"class": "Any", "manifest": manifest} for manifest in manifests]
"""


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """An engine whose library is pyarrow, in the test environment."""
    (tmp_path / "adapter.py").write_text(ADAPTER)
    (tmp_path / "pins.txt").write_text(f"pyarrow=={pa.__version__}\n")
    monkeypatch.setenv("ARTISAN_ENGINE_SMALL", sys.prefix)
    stub_engine = replace(DATAJUICER, name="small", distribution="pyarrow", directory=tmp_path)
    yield stub_engine
    processes.stop_idle_processes(stub_engine)


@pytest.fixture
def installable_engine(tmp_path, monkeypatch):
    """An engine that is installed from a local directory of wheels."""
    (tmp_path / "pins.txt").write_text("tiny==1.0\n")
    with zipfile.ZipFile(tmp_path / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
        )
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    for name, value in {
        "ARTISAN_ENGINES_DIR": tmp_path / "engines",
        "UV_FIND_LINKS": tmp_path,
        "UV_CACHE_DIR": tmp_path / "cache",
        "UV_OFFLINE": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    stub_engine = replace(DATAJUICER, name="tiny", distribution="tiny", directory=tmp_path)
    monkeypatch.setitem(ENGINES, "tiny", stub_engine)
    return stub_engine


def get_engine_pid(engine):
    return call_adapter(engine, "get_process_info").value["pid"]


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_cli_installs_a_missing_engine_and_lists_it(installable_engine: Engine, capsys):
    def get_listed_engine():
        assert main(["engines", "list", "--json"]) == 0
        return json.loads(capsys.readouterr().out)[-1]

    assert "`artisan engines install tiny`" in get_listed_engine()["error"]
    assert main(["engines", "install", "tiny"]) == 0
    assert str(installable_engine.install_directory) in capsys.readouterr().out
    assert get_listed_engine()["ready"]
    assert not install_engine(installable_engine)
    assert install_engine(installable_engine, force=True)


def test_a_partial_install_is_not_used_and_can_be_retried(installable_engine: Engine, tmp_path):
    wheel = next(tmp_path.glob("*.whl"))
    hidden = wheel.rename(tmp_path / "hidden")
    with pytest.raises(OperatorError, match="could not be installed"):
        install_engine(installable_engine)
    assert (installable_engine.install_directory / "bin/python").exists()
    with pytest.raises(OperatorError, match=r"^worker_unavailable.*not completely installed"):
        find_environment(installable_engine)
    hidden.rename(wheel)
    with ThreadPoolExecutor() as threads:
        assert sorted(threads.map(install_engine, [installable_engine] * 3)) == [False, False, True]
    assert (
        find_environment(installable_engine).python
        == installable_engine.install_directory / "bin/python"
    )


def test_an_existing_environment_must_have_the_pinned_library(
    installable_engine: Engine, monkeypatch, tmp_path
):
    install_engine(installable_engine)
    installed, home = find_environment(installable_engine), installable_engine.install_directory
    monkeypatch.setenv(installable_engine.environment_variable, str(home))
    assert find_environment(installable_engine) == installed

    extra = next(home.glob("lib/*/site-packages")) / "extra-1.dist-info"
    extra.mkdir()
    (extra / "METADATA").write_text("Name: extra\nVersion: 1\n")
    assert find_environment(installable_engine).digest != installed.digest

    (tmp_path / "pins.txt").write_text("tiny==2.0\n")
    for path, message in [
        (home, "has tiny 1.0; expected version 2.0"),
        (sys.executable, "has no tiny"),
        (tmp_path, "is not a working Python"),
    ]:
        monkeypatch.setenv(installable_engine.environment_variable, str(path))
        with pytest.raises(OperatorError, match=message):
            find_environment(installable_engine)


@pytest.mark.parametrize("builtin_engine", ENGINES.values(), ids=ENGINES)
def test_pins_are_names_and_exact_versions(builtin_engine):
    from packaging.requirements import Requirement

    for pin in map(Requirement, builtin_engine.pins_path.read_text().splitlines()):
        assert pin.url is None
        assert [part.operator for part in pin.specifier] == ["=="]


def test_one_process_is_reused_across_calls_and_adapter_errors(engine):
    started = get_engine_pid(engine)
    for rows in (100_000, 1, 0):
        table, value = pa.table({"n": pa.array(range(rows), pa.int64())}), "é\n" * rows * 10
        assert call_adapter(engine, "echo", table, {"value": value}) == (table, value)
    assert call_adapter(engine, "echo") == (None, None)
    with pytest.raises(OperatorError, match=r"^datajuicer_failed: KeyError: 'no such") as caught:
        call_adapter(engine, "raise_error")
    assert "adapter.py" in caught.value.details["traceback"]
    assert get_engine_pid(engine) == started


def test_an_engine_does_not_inherit_environment_variables_or_modules(engine, monkeypatch):
    monkeypatch.setenv("ANY_NAME", "a-secret")
    process_info = call_adapter(engine, "get_process_info").value
    assert "a-secret" not in json.dumps(process_info)
    assert process_info["variables"]["HF_HUB_OFFLINE"] == "1"
    assert "artisan_dagster" not in process_info["modules"]
    processes.stop_idle_processes(engine)
    assert not Path(process_info["variables"]["HOME"]).exists()


def test_a_dead_process_is_reported_and_replaced(engine):
    with pytest.raises(OperatorError, match=r"^worker_unavailable.*code 3.\nfinal output"):
        call_adapter(engine, "exit_process")
    os.kill(idle := get_engine_pid(engine), signal.SIGKILL)
    wait_until(lambda: has_exited(idle) and psutil.Process(idle).num_threads() == 1)
    assert get_engine_pid(engine) != idle


def test_a_process_exits_after_the_idle_timeout(engine, monkeypatch):
    monkeypatch.setattr(processes, "IDLE_TIMEOUT_SECONDS", 0.05)
    first = get_engine_pid(engine)
    wait_until(lambda: has_exited(first))
    assert get_engine_pid(engine) != first


def test_an_adapter_import_error_is_reported(engine):
    (engine.directory / "adapter.py").write_text("import absent_library")
    with pytest.raises(OperatorError, match=r"(?s)^worker_unavailable.*absent_library"):
        call_adapter(engine, "echo", arguments={"value": "x" * 5_000_000})


def test_timeout_and_cancellation_kill_the_process(engine, tmp_path):
    flag = tmp_path / "spinning"

    def check_cancel():
        if flag.exists():
            raise KeyboardInterrupt

    first = get_engine_pid(engine)
    with pytest.raises(KeyboardInterrupt):
        call_adapter(engine, "busy_loop", arguments={"flag": str(flag)}, check_cancel=check_cancel)
    assert has_exited(first)
    second = get_engine_pid(engine)
    with pytest.raises(OperatorError, match=r"^worker_unavailable.*within 0.2 s"):
        call_adapter(engine, "busy_loop", arguments={"flag": str(flag)}, timeout=0.2)
    assert has_exited(second)


@pytest.mark.slow
def test_concurrent_calls_receive_their_own_responses(engine):
    def call_echo(n):
        table, value = call_adapter(
            engine, "echo", pa.table({"n": [n]}), {"value": n, "delay": 0.01}
        )
        return table["n"][0].as_py(), value, get_engine_pid(engine)

    with ThreadPoolExecutor(8) as threads:
        responses = list(threads.map(call_echo, range(40)))
    assert [response[:2] for response in responses] == [(n, n) for n in range(40)]
    assert 1 < len({response[2] for response in responses}) <= processes.MAX_PROCESSES


def test_a_prestarted_process_serves_the_first_call(engine):
    before = set(psutil.Process().children())
    processes.prestart_process(engine)
    processes.prestart_process(engine)
    (started,) = set(psutil.Process().children()) - before
    assert get_engine_pid(engine) == started.pid


@pytest.mark.slow
def test_accumulated_wait_time_spawns_a_second_process(engine):
    def call_echo(_):
        call_adapter(engine, "echo", None, {"delay": 0.05})

    before = set(psutil.Process().children())
    get_engine_pid(engine)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(call_echo, range(30)))
    assert len(set(psutil.Process().children()) - before) == 2


def test_a_busy_engine_exits_with_its_parent_while_a_fork_is_alive(engine, tmp_path, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    script = f"""
import os, sys
from pathlib import PosixPath
from {Engine.__module__} import Engine
from {processes.__name__} import call_adapter
engine = {engine!r}
first = call_adapter(engine, "get_process_info").value["pid"]
if not (fork := os.fork()):
    sys.exit(call_adapter(engine, "get_process_info").value["pid"] == first)
assert os.waitpid(fork, 0)[1] == 0
assert call_adapter(engine, "get_process_info").value["pid"] == first
if not os.fork():
    sys.exit(sys.stdin.read() or 0)
call_adapter(engine, "busy_loop", arguments={{"flag": os.path.abspath("spinning")}})
"""
    variables = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, env=variables, stdin=subprocess.PIPE
    ) as parent:
        flag = tmp_path / "spinning"
        try:
            pid = int(wait_until(lambda: flag.exists() and flag.read_text()))
        finally:
            parent.kill()
        wait_until(lambda: has_exited(pid))
    [orphaned_directory] = scratch.iterdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    wait_until(
        lambda: (
            get_engine_pid(engine)
            and (processes.stop_idle_processes(engine) or not orphaned_directory.exists())
        )
    )


def test_an_operator_outside_the_schema_subset_is_listed_as_rejected(engine, monkeypatch):
    allowlist = {"plain": {"n": {"type": "integer"}}, "either": {"n": {"anyOf": []}}}
    (engine.directory / "allowlist.yaml").write_text(json.dumps(allowlist))
    catalog = catalogs.build_catalog(engine)
    assert [entry["manifest"]["name"] for entry in catalog["operators"]] == ["plain"]

    (engine.directory / "catalogue.json").write_text(json.dumps({**catalog, "operators": []}))
    monkeypatch.setitem(ENGINES, "small", engine)
    assert Registry().get_entry("either@1").state == "invalid_manifest"
    with pytest.raises(OperatorError, match=r"^operator_invalid_manifest.*'anyOf'"):
        Registry().get("either@1")


def test_the_cache_key_includes_the_adapter_source(engine, monkeypatch):
    operator = Registry().get_current_entry("dj_clean_html_mapper").operator
    monkeypatch.setitem(ENGINES, "datajuicer", engine)
    before = operator.key_parts()
    (engine.directory / "adapter_more.py").write_text("changed = True")
    assert operator.key_parts() != before
