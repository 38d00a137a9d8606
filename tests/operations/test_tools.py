"""External tools: running them, their environments, and the cache key parts of both."""

import os
import shutil
import subprocess
import sys
import time
import venv
from enum import StrEnum
from pathlib import Path

import psutil
import pytest
from polling import wait_until
from pydantic import SecretStr
from repository import ROOT
from sample_operations import Add, OverItems, get_counts

from artisan_dagster import (
    ApptainerEnvironmentSpec,
    CompositeDefinition,
    DataArtifact,
    DefinitionError,
    DockerEnvironmentSpec,
    Environments,
    ExternalToolError,
    IngestData,
    InputError,
    InputSpec,
    LocalEnvironmentSpec,
    OutputSpec,
    ToolSpec,
    build_definitions,
    format_args,
    run_command,
)
from artisan_dagster.examples import (
    DataGenerator,
    DataTransformer,
    DataTransformerConfig,
    DataTransformerScript,
)

HOST = LocalEnvironmentSpec()
SHELL_UNSAFE_NAME = "a b;$(x)'.csv"


class RunTool(OverItems):
    """Replace each item with the tool's standard output for the item's file."""

    name = "run_tool"
    tool: ToolSpec = ToolSpec(executable="cat")
    environments: Environments = Environments(local=LocalEnvironmentSpec(env={"KEPT": "kept"}))

    def execute(self, inputs):
        (artifact,) = inputs.inputs["data"]
        command = [*self.tool.parts(), artifact.materialized_path]
        completed = run_command(self.environments.current(), command, cwd=inputs.execute_dir)
        return [DataArtifact.draft(completed.stdout.encode(), artifact.filename)]


class AddThenTool(CompositeDefinition):
    name = "add_then_tool"

    class InputRole(StrEnum):
        data = "data"

    class OutputRole(StrEnum):
        data = "data"

    inputs = {"data": InputSpec(artifact_type="data")}
    outputs = {"data": OutputSpec(artifact_type="data")}
    with_tool: bool = True

    def compose(self, ctx):
        step = ctx.run(Add, {"data": ctx.input("data")})
        if self.with_tool:
            inner = {"local": {"env": {"A": "inner", "B": "inner"}}}
            step = ctx.run(RunTool, {"data": step.output("data")}, environment=inner)
        ctx.output("data", step.output("data"))


class RecordDevice(OverItems):
    name = "record_device"

    def create_drafts(self, items):
        time.sleep(0.5)
        text = f"{os.environ['CUDA_VISIBLE_DEVICES']} {os.getpid()}"
        return [DataArtifact.draft(text.encode(), items[0].filename)]


def write_script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def get_texts(result):
    return [artifact.content.decode() for artifact in result.artifacts("data")]


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def run_tool(new_pipeline, ingest):
    def run(**options):
        pipeline = new_pipeline()
        return pipeline.run(RunTool, {"data": ingest(pipeline, a=1)}, **options)

    return run


def test_format_args():
    params = {
        "n": 0,
        "on": True,
        "off": False,
        "none": None,
        "list": [1, "a"],
        "s": SHELL_UNSAFE_NAME,
    }
    assert format_args(params) == [
        "--n",
        "0",
        "--on",
        "--list",
        '[1, "a"]',
        "--s",
        SHELL_UNSAFE_NAME,
    ]


def test_a_failing_command_reports_its_exit_code_and_output(tmp_path):
    command = ["sh", "-c", r"echo out; printf 'bad \377\n' >&2; exit 3"]

    with pytest.raises(ExternalToolError, match=r"exited with code 3\.\nbad") as raised:
        run_command(HOST, command, log_path=tmp_path / "log")

    error = raised.value
    assert (error.command, error.return_code, error.stdout) == (command, 3, "out\n")
    assert sorted((tmp_path / "log").read_text().splitlines()) == ["bad \ufffd", "out"]


def test_shell_strings_and_missing_programs_are_rejected():
    with pytest.raises(InputError, match="list of arguments"):
        run_command(HOST, "echo hello")
    with pytest.raises(ExternalToolError, match="Cannot start no-such-program"):
        run_command(HOST, ["no-such-program"])


def test_output_is_streamed_on_request_and_never_blocks(capfd):
    code = "import sys; sys.stderr.write('e' * 300_000); print('o' * 300_000)"

    completed = run_command(HOST, [sys.executable, "-c", code], stream_output=True)

    assert tuple(capfd.readouterr()) == (completed.stdout, completed.stderr)
    assert (len(completed.stdout), len(completed.stderr)) == (300_001, 300_000)


@pytest.mark.slow
def test_a_timeout_kills_a_process_group_that_ignores_sigterm():
    with pytest.raises(ExternalToolError, match=r"timed out after 0\.3 s") as raised:
        run_command(HOST, ["sh", "-c", "trap '' TERM; sleep 60 & echo $!; wait"], timeout=0.3)

    assert raised.value.return_code == -1
    wait_until(lambda: has_exited(int(raised.value.stdout)))


def test_a_background_child_does_not_block_the_command():
    completed = run_command(HOST, ["sh", "-c", "sleep 60 & echo $!"], timeout=30)

    wait_until(lambda: has_exited(int(completed.stdout)))


def test_a_tool_dies_with_the_process_that_runs_it():
    code = (
        "from artisan_dagster import LocalEnvironmentSpec, run_command\n"
        "run_command(LocalEnvironmentSpec(), ['sh', '-c', 'sleep 60 & echo $!; wait'],"
        " stream_output=True)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        pid = int(caller.stdout.readline())
        caller.kill()

    wait_until(lambda: has_exited(pid))


def test_a_failing_tool_s_output_is_in_the_failure(run_tool, tmp_path):
    tool = write_script(tmp_path / "tool", "echo no such residue >&2; exit 2")

    (failure,) = run_tool(tool={"executable": tool}).failures

    assert "exited with code 2" in failure.error
    assert failure.log == "no such residue\n"


@pytest.mark.slow
def test_a_tool_is_keyed_by_content_and_not_by_path(run_tool, tmp_path):
    first = write_script(tmp_path / "here" / "tool", "echo one")
    assert get_texts(run_tool(tool={"executable": first})) == ["one\n"]
    moved = write_script(tmp_path / "there" / "tool", "echo one")
    assert get_counts(run_tool(tool={"executable": moved})) == (0, 1, 0)

    edited = run_tool(tool={"executable": write_script(moved, "echo two")})

    assert get_texts(edited) == ["two\n"]
    (reason,) = edited.reasons
    label, old, arrow, new = reason.rsplit(" ", 3)
    assert (label, arrow, len(old), len(new), old == new) == ("tool executable", "->", 8, 8, False)


@pytest.mark.slow
def test_units_that_end_after_their_tool_changed_fail(new_pipeline, ingest, tmp_path):
    edit = f'case "$1" in */b.*) [ -e {tmp_path}/no_edit ] || echo >> "$0";; esac; echo one'

    def run():
        pipeline, tool = new_pipeline(), {"executable": write_script(tmp_path / "tool", edit)}
        data = ingest(pipeline, a=1, b=2, c=3)
        return pipeline.run(RunTool, {"data": data}, tool=tool, execution={"max_workers": 1})

    first = run()
    (tmp_path / "no_edit").touch()
    second = run()

    assert (first.status, [failure.item for failure in first.failures]) == ("partial", ["b", "c"])
    assert f"{tmp_path}/tool changed while the step ran" in first.failures[0].error
    assert (get_counts(second), second.reasons) == ((2, 1, 0), ["2 items not cached last time"])


def test_a_new_hard_link_to_a_tool_fails_nothing(run_tool, tmp_path):
    tool = write_script(tmp_path / "tool", f'ln "$0" {tmp_path}/link; echo one')

    assert get_texts(run_tool(tool={"executable": tool})) == ["one\n"]


def test_slurm_requires_the_tool_on_the_coordinator(run_tool):
    with pytest.raises(InputError, match=r"not on PATH.*The coordinator needs it too"):
        run_tool(tool={"executable": "absent-tool"}, backend="slurm")


def test_a_script_may_be_named_relative_to_the_caller(run_tool, tmp_path, monkeypatch):
    (tmp_path / "tool.py").write_text("import sys; print(sys.argv[1])")
    monkeypatch.chdir(tmp_path)
    tool = {"executable": "tool.py", "interpreter": sys.executable, "subcommand": "fold"}

    assert get_texts(run_tool(tool=tool)) == ["fold\n"]


def test_a_missing_tool_stops_new_work_but_not_a_cached_step(
    run_tool, pipeline, ingest, tmp_path, read_table
):
    tool = {"executable": write_script(tmp_path / "tool", "echo one")}
    run_tool(tool=tool)
    tool["executable"].unlink()

    assert get_counts(run_tool(tool=tool)) == (0, 1, 0)
    with pytest.raises(InputError, match=r"Step 'run_tool': .*/tool' does not exist"):
        pipeline.run(RunTool, {"data": ingest(pipeline, a=1, b=2)}, tool=tool)
    assert read_table("failures").is_empty()


def test_a_changed_variable_is_named_and_a_secret_is_not_stored(run_tool, tmp_path, read_table):
    tool = {"executable": write_script(tmp_path / "tool", 'echo "$KEPT $MODE ${#TOKEN}"')}

    def run(mode, token):
        variables = {"MODE": mode, "TOKEN": SecretStr(token)}
        return run_tool(tool=tool, environment={"local": {"env": variables}})

    assert get_texts(run("fast", "hunter2")) == ["kept fast 7\n"]
    assert run("slow", "hunter2").reasons == ["environment env.MODE 'fast' -> 'slow'"]
    assert get_texts(run("slow", "hunter22")) == ["kept slow 8\n"]
    assert "hunter" not in read_table("steps").write_json()


def test_a_virtual_environment_is_keyed_by_its_packages(run_tool, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    (tmp_path / "tool.py").write_text("import sys; print(sys.prefix)")
    options = {
        "tool": {"executable": tmp_path / "tool.py", "interpreter": "python"},
        "environment": {"local": {"venv_path": tmp_path / "venv"}},
    }
    assert get_texts(run_tool(**options)) == [f"{tmp_path / 'venv'}\n"]

    (next(tmp_path.glob("venv/lib/*/site-packages")) / "numpy-2.0.dist-info").mkdir()

    assert run_tool(**options).reasons[0].startswith("environment venv packages ")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment": "docker"}, "'docker' is not configured.*Valid choices: 'local'"),
        ({"environment": {"locl": {}}}, "Did you mean 'local'"),
        ({"environment": {"local": {"venv_path": "/absent"}}}, "not a virtual environment"),
        ({"tool": {"executible": "x"}}, "Did you mean 'executable'"),
        ({"tool": {"executable": "no-such-tool"}}, "'no-such-tool' is not on PATH"),
        ({"tool": {"executable": __file__}}, "is not executable"),
        ({"resources": {"time_limit": "an hour"}}, "HH:MM:SS"),
        ({"resources": {"extra": {"mem": "1G"}}}, "set by resources.memory_gb"),
        ({"resources": {"max_memory_gb": 1}}, "below memory_gb"),
    ],
)
def test_invalid_settings_are_rejected(run_tool, options, message):
    with pytest.raises(InputError, match=message):
        run_tool(**options)


@pytest.mark.parametrize(
    ("backend", "message"), [("slurm", "sbatch is not on PATH"), ("slurm_intra", "an allocation")]
)
def test_slurm_backends_report_missing_prerequisites(
    pipeline, ingest, monkeypatch, backend, message
):
    data = ingest(pipeline)
    monkeypatch.setenv("PATH", "/absent")

    with pytest.raises(InputError, match=message):
        pipeline.run(Add, {"data": data}, backend=backend)


def test_a_param_cannot_take_a_setting_s_name():
    with pytest.raises(DefinitionError, match="tool is a setting"):

        class Clash(Add):
            tool: str = "hammer"


def test_a_composite_s_overrides_reach_the_steps_that_have_a_tool(pipeline, ingest, tmp_path):
    inputs = {"data": ingest(pipeline, a=1)}
    options = {
        "tool": {"executable": write_script(tmp_path / "tool", 'echo "$KEPT $A $B"')},
        "environment": {"local": {"env": {"B": "outer"}}},
    }
    pipeline.run(Add, inputs)

    pipeline.expand(AddThenTool, inputs, **options)

    assert (get_counts(pipeline[2]), get_texts(pipeline[3])) == ((0, 1, 0), ["kept inner outer\n"])
    assert get_texts(pipeline.run(AddThenTool, inputs, **options)) == ["kept inner outer\n"]
    with pytest.raises(InputError, match="would do nothing"):
        pipeline.run(AddThenTool, inputs, {"with_tool": False}, **options)


def test_the_example_script_agrees_with_the_example_in_python(pipeline):
    data = pipeline.run(DataGenerator, params={"count": 2, "seed": 1}).output("datasets")
    params = {"scale_factors": [2.0], "noise_amplitudes": [0.5], "seed": 3}
    configs = pipeline.run(DataTransformerConfig, data, params).output("config")

    scripted = pipeline.run(DataTransformerScript, {"dataset": data, "config": configs})

    params = {"scale_factor": 2.0, "noise_amplitude": 0.5, "seed": 3}
    expected = pipeline.run(DataTransformer, data, params).artifacts("dataset")
    assert [a.content for a in scripted.artifacts("dataset")] == [a.content for a in expected]
    assert scripted.artifacts("dataset")[1].original_name == "dataset_00001_config_0_variant_0"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "expected"), [pytest.param(1, ["3", "5", "7"], marks=pytest.mark.slow), (2, ["3,5"])]
)
def test_local_workers_get_disjoint_gpus(pipeline, ingest, monkeypatch, gpus, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,7")
    inputs = {"data": ingest(pipeline, **{f"i{n}": n for n in range(12 if gpus == 1 else 2)})}

    result = pipeline.run(RecordDevice, inputs, resources={"gpus": gpus})

    assert sorted(text.split()[0] for text in set(get_texts(result))) == expected


def test_docker_command_arguments(tmp_path):
    (file := tmp_path / 'a,"b".csv').touch()
    (cwd := tmp_path / "work").mkdir()
    spec = DockerEnvironmentSpec(image="tool:1", env={"TOKEN": "x"}, binds=[("/data", "/db")])

    assert spec.wrap_command(["tool", str(file)], cwd) == [
        *["docker", "run", "--rm", "--init", "--user", f"{os.getuid()}:{os.getgid()}"],
        *["--env", "TOKEN", "--mount", "type=bind,destination=/db,source=/data"],
        *["--mount", f"type=bind,destination={cwd},source={cwd}", "--mount"],
        f'type=bind,"destination={tmp_path}/a,""b"".csv","source={tmp_path}/a,""b"".csv",readonly',
        *["--workdir", str(cwd), "--entrypoint", "tool", "tool:1", str(file)],
    ]
    assert spec.prepare_env()["TOKEN"] == "x"


@pytest.mark.slow
def test_the_launchpad_selects_an_environment(write_items, delta_root, tmp_path, monkeypatch):
    write_script(tmp_path / "bin" / "docker", "echo in a container")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def build_pipeline(pipeline):
        data = pipeline.run(IngestData, write_items(a=1)).output("data")
        pipeline.run(RunTool, data, environment={"docker": {"image": "tool:1"}})

    job = build_definitions(build_pipeline, delta_root=delta_root).resolve_job_def("build_pipeline")
    job.execute_in_process()

    node = "build_pipeline__run_tool"
    result = job.execute_in_process({"ops": {node: {"config": {"environment": "docker"}}}})

    (event,) = result.asset_materializations_for_node(node)
    assert event.metadata["why it ran"].value == "environment local -> docker"


@pytest.fixture
def shell_unsafe_file(pipeline, tmp_path):
    (tmp_path / SHELL_UNSAFE_NAME).write_text("v\n1\n")
    return pipeline.run(IngestData, [tmp_path / SHELL_UNSAFE_NAME]).output("data")


@pytest.fixture
def require_program(monkeypatch):
    installed = ROOT / ".venv" / "environments" / "bin"
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{installed}")

    def skip_if_missing(program):
        if not shutil.which(program):
            pytest.skip(f"{program} is absent. scripts/setup-environments.sh installs it.")

    return skip_if_missing


@pytest.mark.slurm  # So that it runs after the setup scripts.
def test_a_tool_runs_in_pixi(pipeline, shell_unsafe_file, tmp_path, require_program):
    require_program("pixi")
    manifest = tmp_path / "pixi.toml"
    workspace = (
        '[workspace]\nname = "t"\nchannels = []\nplatforms = ["linux-64", "linux-aarch64"]\n'
    )
    manifest.write_text(f'{workspace}[activation.env]\nWHERE = "in pixi"\n')
    options = {
        "tool": {"executable": write_script(tmp_path / "tool", 'echo "$WHERE"; cat "$1"')},
        "environment": {"active": "pixi", "pixi": {"manifest_path": manifest}},
    }
    with pytest.raises(InputError, match="run `pixi install`"):
        pipeline.run(RunTool, shell_unsafe_file, **options)
    subprocess.run(["pixi", "install", "--manifest-path", manifest], check=True)

    assert get_texts(pipeline.run(RunTool, shell_unsafe_file, **options)) == ["in pixi\nv\n1\n"]
    manifest.write_text(f'{workspace}[activation.env]\nWHERE = "edited"\n')
    assert get_texts(pipeline.run(RunTool, shell_unsafe_file, **options)) == ["edited\nv\n1\n"]


@pytest.mark.slurm  # So that it runs after the setup scripts.
def test_a_tool_runs_in_apptainer(pipeline, shell_unsafe_file, tmp_path, require_program):
    require_program("apptainer")
    programs = ["/bin/sh", "/bin/cat"]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout.split()
    for path in {*programs, *(word for word in linked if word.startswith(("/lib", "/usr/lib")))}:
        (copy := Path(f"{tmp_path}/root{path}")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    (tmp_path / "root" / "where").write_text("in the image\n")
    subprocess.run(["apptainer", "build", tmp_path / "i.sif", tmp_path / "root"], check=True)
    spec = ApptainerEnvironmentSpec(image=str(tmp_path / "i.sif"), env={"TEXT": SHELL_UNSAFE_NAME})

    result = pipeline.run(
        RunTool,
        shell_unsafe_file,
        tool={"executable": write_script(tmp_path / "tool", 'echo "$TEXT"; cat /where "$1"')},
        environment={"active": "apptainer", "apptainer": spec},
    )

    assert get_texts(result) == [f"{SHELL_UNSAFE_NAME}\nin the image\nv\n1\n"], result.failures
