"""Secrets are injected by every route, and searched for in all stored, printed or exported data."""

import json
import logging
import os
import shlex
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar
from urllib.parse import quote, quote_plus

import dagster as dg
import polars as pl
import pytest
from pydantic import BaseModel, Field, PostgresDsn, SecretBytes, SecretStr, field_validator
from sample_operations import Measure, get_counts

from artisan_dagster import (
    ArtifactResult,
    CompositeDefinition,
    IngestData,
    LocalEnvironmentSpec,
    OperatorManifest,
    OperatorResult,
    RowOperator,
    build_definitions,
    build_recipe,
    configure_logging,
    export_crate,
    format_args,
    operation,
    plan,
    run_command,
)
from artisan_dagster.cli.main import main
from artisan_dagster.core.errors import ExternalToolError, InputError
from artisan_dagster.core.redaction import MASK, redact_text, redact_value, register_secrets
from artisan_dagster.curators.merge import Merge
from artisan_dagster.operations.table_operation import TableOperation

MARKER = "Zq7Xv"
"""Every injected secret starts and ends with this, so that a fragment of one is detected too."""


def make_secret(label):
    return f"{MARKER}{label}0{MARKER}"


GLOBAL_SECRET = SecretStr(make_secret("global"))


@dataclass
class Account:
    login: SecretStr


class Database(BaseModel):
    dsn: PostgresDsn
    certificates: list[SecretBytes]


def make_params(version=""):
    def make_versioned_secret(label):
        return make_secret(label + version)

    return {
        "login": make_versioned_secret("""it's a "\\/é&\n"""),
        "accounts": {"main": [Account(SecretStr(make_versioned_secret("account")))]},
        "database": {
            "dsn": f"postgres://me:{make_versioned_secret('dsn')}@db.invalid/x",
            "certificates": [make_versioned_secret("bytes").encode()],
        },
        "api_key": make_versioned_secret("named"),
        "options": {
            "headers": {"Authorization": f"Bearer {make_versioned_secret('header')}"},
            "mirror": f"https://me:{make_versioned_secret('url%2F')}@mirror.invalid/?token={make_versioned_secret('query')}&n=1",
            "libpq": f"host=db.invalid password={make_versioned_secret('libpq')} dbname=x",
            "arguments": ["--password", make_versioned_secret("flag")],
            "sort_key": "sample",
        },
    }


class Leak(Measure):
    """Prints its secrets in many encodings, then succeeds or fails according to the item's name."""

    name = "leak"

    class Params(BaseModel):
        login: SecretStr
        accounts: dict[str, list[Account]]
        database: Database
        api_key: str
        options: dict

    params: Params

    def list_secrets(self):
        params = self.params
        return [
            params.login.get_secret_value(),
            params.accounts["main"][0].login.get_secret_value(),
            params.database.dsn.hosts()[0]["password"],
            params.database.certificates[0].get_secret_value().decode(),
            params.api_key,
            params.options["headers"]["Authorization"].split()[1],
            params.options["mirror"].split(":")[2].split("@")[0].replace("%2F", "/"),
            params.options["mirror"].split("=")[1].split("&")[0],
            params.options["libpq"].split("=")[2].split()[0],
            params.options["arguments"][1],
            self.environments.current().prepare_env()["TOOL_TOKEN"],
            os.environ["SERVICE_PASSWORD"],
        ]

    def measure_artifact(self, artifact):
        secrets, environment = self.list_secrets(), self.environments.current()
        encoders = (str, repr, ascii, json.dumps, shlex.quote, quote, quote_plus)
        text = " ".join(encode(secret) for secret in secrets for encode in encoders)
        run_command(environment, ["printf", "%s\n", f"WARNING {text}"], stream_output=True)
        match artifact.original_name:
            case "raises":
                raise ValueError(text, GLOBAL_SECRET.get_secret_value(), self.params)
            case "tool":
                run_command(environment, ["sh", "-c", 'echo "$@" >&2; exit 3', "sh", *secrets * 5])
            case "absent":
                run_command(environment, ["./absent-tool", *secrets])
            case "crashes" | "hangs":
                print(text * 10, flush=True)
                os._exit(3) if artifact.original_name == "crashes" else time.sleep(60)
        return {"length": sum(map(len, secrets))}

    def postprocess(self, inputs):
        result = super().postprocess(inputs)
        return ArtifactResult(artifacts=result.artifacts, metadata={"used": self.list_secrets()})


def add_leaking_step(pipeline, paths, version="", **options):
    data = pipeline.run(IngestData, name="ingest", inputs=paths).output("data")
    environment = {"local": {"env": {"TOOL_TOKEN": make_secret("tool" + version), "MODE": "fast"}}}
    return pipeline.run(
        Leak, {"data": data}, params=make_params(version), environment=environment, **options
    )


@pytest.fixture(autouse=True)
def set_secret_variable(monkeypatch):
    monkeypatch.setenv("SERVICE_PASSWORD", make_secret("variable"))


@pytest.fixture
def log_directory(tmp_path, monkeypatch, capfd):
    logger = logging.getLogger("artisan_dagster")
    for name in ("handlers", "level", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    configure_logging(logs_root=tmp_path / "logs")
    yield tmp_path / "logs"
    for handler in logger.handlers:
        handler.close()
    logger.setLevel(logging.NOTSET)


def assert_no_secret(text, source=""):
    index = text.find(MARKER)
    assert index < 0, f"{source}: {text[max(index - 100, 0) : index + 100]!r}"
    assert MARKER.encode().hex() not in text, source


def assert_no_secret_in_files(directory):
    """Search every file, including superseded table versions, with Parquet decoded."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    assert paths
    for path in paths:
        assert_no_secret(path.read_bytes().decode("latin-1"), path)
        if path.suffix == ".parquet":
            assert_no_secret(str(pl.read_parquet(path).rows()), path)


def run_cli(delta_root, *commands):
    for command in commands:
        for flags in ([], ["--json"])[: 1 if command[0] == "export" else 2]:
            assert main(["--store", str(delta_root), *map(str, command), *flags]) in (0, 1), command


@pytest.mark.parametrize("backend", [pytest.param("local", marks=pytest.mark.slow), "in_process"])
def test_no_secret_is_stored_printed_or_exported(
    backend, new_pipeline, write_items, delta_root, read_table, tmp_path, log_directory, capfd
):
    failing = ["raises", "tool", "absent", *(["crashes"] if backend == "local" else [])]
    paths = write_items(succeeds=1, **dict.fromkeys(failing, 2))
    if backend == "local":
        with new_pipeline(preserve_staging=True) as pipeline:
            execution = {"timeout_seconds": 2}
            hung = add_leaking_step(pipeline, write_items(hangs=3), execution=execution)
        assert "Timed out" in hung.failures[0].error and MASK in hung.failures[0].log
    with new_pipeline(backend=backend) as pipeline:
        first = add_leaking_step(pipeline, paths[:1])
    with new_pipeline(backend=backend, preserve_staging=True) as pipeline:
        second = add_leaking_step(pipeline, paths, "second")

    assert get_counts(second) == (len(paths), 0, len(failing))
    assert f'params.api_key "{MASK}" has other content' in second.reasons
    assert f"environment env.TOOL_TOKEN '{MASK}' has other content" in second.reasons
    failures = {failure.item: failure for failure in second.failures}
    assert all(MASK in failure.error + failure.log for failure in failures.values())
    assert "exited with code 3" in failures["tool"].error
    options = second.record.params["options"]
    assert options["mirror"] == f"https://me:{MASK}@mirror.invalid/?token={MASK}&n=1"
    assert options["libpq"] == f"host=db.invalid password={MASK} dbname=x"
    assert options["sort_key"] == "sample"
    assert second.record.key_parts["environment"]["env.MODE"] == "fast"
    assert MASK in read_table("executions")["metadata"].drop_nulls()[0]

    metric_id = second.artifacts("metrics")[0].artifact_id
    run_cli(
        delta_root,
        ["status"],
        ["runs"],
        ["diff"],
        ["lineage", metric_id],
        ["why", "raises"],
        ["export", "crate", tmp_path / "crate"],
        ["export", "files", tmp_path / "files", "--step", "leak"],
        ["export", "metrics", tmp_path / "metrics.csv"],
    )
    preview = plan(lambda p: add_leaking_step(p, paths, "third"), delta_root, name="test")
    assert "params.api_key" in str(preview)
    assert_no_secret(repr([preview, first.record, second.record, second.failures]))
    terminal = "".join(capfd.readouterr())
    assert "WARNING " + MASK in terminal
    assert_no_secret(terminal, "terminal")
    assert "First error" in (log_directory / "pipeline.log").read_text()
    assert_no_secret_in_files(tmp_path)


def test_the_cache_key_follows_a_secret_even_if_the_tool_is_absent(
    new_pipeline, write_items, tmp_path
):
    tool, paths = tmp_path / "tool", write_items(a=1)
    tool.touch(0o700)

    def run(version):
        pipeline = new_pipeline(backend="in_process")
        return get_counts(add_leaking_step(pipeline, paths, version, tool={"executable": tool}))

    assert [run("a"), run("a"), run("b")] == [(1, 0, 0), (0, 1, 0), (1, 0, 0)]
    tool.unlink()
    assert run("b") == (0, 1, 0)
    with pytest.raises(InputError, match="does not exist"):
        run("c")


@pytest.mark.slow
def test_no_secret_reaches_dagster(write_items, tmp_path, capfd):
    paths = write_items(succeeds=1, raises=2, tool=3)
    definitions = build_definitions(
        lambda pipeline: add_leaking_step(pipeline, paths, "dagster"),
        delta_root=tmp_path / "delta",
        name="p",
    )
    job = definitions.resolve_job_def("p")
    defaults = dg.validate_run_config(job)
    params = {"api_key": {"env": "SERVICE_PASSWORD"}}
    changed = {"ops": {"p__leak": {"config": {"params": params, "failure_policy": "fail_fast"}}}}
    (tmp_path / "home").mkdir()
    with dg.DagsterInstance.local_temp(str(tmp_path / "home")) as instance:
        partial = job.execute_in_process(instance=instance)
        failed = job.execute_in_process(changed, instance=instance, raise_on_error=False)
        events = repr([instance.all_logs(result.run_id) for result in (partial, failed)])
        snapshot = dg.serialize_value(job.get_job_snapshot())
    assert partial.success and not failed.success and "first traceback" in events
    for name, text in {"events": events, "job": snapshot, "config": repr(defaults)}.items():
        assert_no_secret(text, name)
    assert_no_secret("".join(capfd.readouterr()), "terminal")
    assert_no_secret_in_files(tmp_path)


def test_an_exception_that_escapes_to_dagster_is_redacted(write_items, tmp_path):
    class Unready(Measure, TableOperation):
        name = "unready"
        api_key: str = make_secret("unready")

        def bind_run(self, run_environment):
            raise ConnectionError(f"The server refused {self.api_key}")

    def build_pipeline(pipeline):
        pipeline.run(Unready, {"data": pipeline.run(IngestData, write_items(a=1)).output("data")})

    job = build_definitions(
        build_pipeline, delta_root=tmp_path / "delta", name="p"
    ).resolve_job_def("p")
    events = repr(job.execute_in_process(raise_on_error=False).all_events)
    assert f"The server refused {MASK}" in events
    assert_no_secret(events)


def test_a_composites_secret_is_masked_under_another_name(pipeline, ingest, tmp_path):
    @operation
    def greet(data: Path, greeting: str) -> dict:
        print(greeting)
        raise ValueError(greeting)

    class Outer(CompositeDefinition):
        name = "outer"
        InputRole: ClassVar = Measure.InputRole
        inputs = Measure.inputs
        login: SecretStr

        def compose(self, ctx):
            ctx.run(
                greet, ctx.input("data"), {"greeting": f"hello {self.login.get_secret_value()}"}
            )

    params = {"login": make_secret("composite")}
    result = pipeline.run(Outer, {"data": ingest(pipeline, a=1)}, params)
    assert result.failures[0].log == f"hello {MASK}\n"
    assert_no_secret_in_files(tmp_path)


@pytest.mark.parametrize("raises", [True, False])
def test_a_curators_error_and_metadata_are_redacted(pipeline, ingest, tmp_path, raises):
    class LeakingMerge(Merge):
        name = "leaking_merge"
        password: str = make_secret("curator")

        def execute_curator(self, *arguments):
            if raises:
                raise ValueError(self.password)
            result = super().execute_curator(*arguments)
            result.metadata["used"] = self.password
            return result

    result = pipeline.run(LeakingMerge, [ingest(pipeline)])
    assert MASK in result.metadata["error" if raises else "used"]
    assert_no_secret_in_files(tmp_path)


@pytest.mark.parametrize("raises", [True, False])
def test_a_row_operators_params_are_redacted(pipeline, tmp_path, raises):
    class Lookup(RowOperator):
        manifest = OperatorManifest(
            name="lookup",
            version="1",
            kind="filter",
            params_schema={
                "type": "object",
                "properties": {"api_key": {"type": "string"}},
                "additionalProperties": False,
            },
        )

        def run(self, batch, params, ctx):
            print(params["api_key"])
            if raises:
                raise ValueError(params["api_key"])
            return OperatorResult(None, [])

    step = {"operator": "lookup@1", "params": {"api_key": make_secret("rows")}}
    recipe = build_recipe({"content_columns": ["text"], "steps": [step]}, operators=[Lookup()])
    (tmp_path / "rows.jsonl").write_text('{"text": "hello"}\n')
    result = pipeline.run(recipe, [tmp_path / "rows.jsonl"])
    assert result.record.params == {"lookup": {"api_key": MASK}} and result.success != raises
    assert_no_secret_in_files(tmp_path)


class Validated(Measure):
    name = "validated"

    class Params(BaseModel):
        login: SecretStr = Field(default=SecretStr(""), max_length=5)
        api_key: str = Field(default="", max_length=5)
        dsn: PostgresDsn | None = None
        database: Database | None = None
        url: str = ""
        count: int = 0

        @field_validator("url")
        @classmethod
        def reject_url(cls, url):
            raise ValueError(f"{url} is unreachable")

    params: Params = Params()


@pytest.mark.parametrize(
    "params",
    [
        {"login": make_secret("invalid1")},
        {"api_key": make_secret("invalid2") * 20},
        {"dsn": f"mysql://me:{make_secret('invalid3')}@host/x"},
        {"dsn": f"postgres//me {make_secret('invalid4')}@host/x"},
        {"database": [make_secret("invalid5")]},
        {"url": f"ftp://me:{make_secret('invalid6')}@host/"},
        {"count": {"password": make_secret("invalid7")}},
    ],
)
def test_a_validation_error_names_the_param_and_not_its_secret(pipeline, ingest, params):
    with pytest.raises(InputError, match=rf"params\.{next(iter(params))}") as raised:
        pipeline.run(Validated, {"data": ingest(pipeline, a=1)}, params=params)
    assert_no_secret("".join(traceback.format_exception(raised.value)) + repr(raised.value))


def test_a_command_receives_a_secret_argument_and_returns_it_unchanged(tmp_path):
    secret = make_secret("argument")
    arguments = [SecretStr(secret), *format_args({"login": SecretStr(secret)})]
    completed = run_command(LocalEnvironmentSpec(), ["echo", *arguments], log_path=tmp_path / "log")
    assert completed.stdout == f"{secret} --login {secret}\n"
    assert (tmp_path / "log").read_text() == f"{MASK} --login {MASK}\n"
    with pytest.raises(ExternalToolError, match=r"^false --token '\*+' --key id exited"):
        run_command(LocalEnvironmentSpec(), ["false", "--token", "abc", "--key", "id"])


def test_a_secret_split_across_writes_is_masked(tmp_path):
    program = (
        "import sys, time\nfor c in sys.argv[1]: print(c, end='', flush=True); time.sleep(.002)"
    )
    command = [sys.executable, "-c", program, SecretStr(make_secret("pieces"))]
    run_command(LocalEnvironmentSpec(), command, log_path=tmp_path / "log")
    assert (tmp_path / "log").read_text() == MASK


def test_the_export_and_diff_of_an_unredacted_store_are_redacted(
    new_pipeline, ingest, delta_root, read_table, tmp_path, capfd
):
    @operation
    def connect(data: Path, api_key: str, url: str) -> dict:
        raise ValueError("refused")

    for version in ("firstValue", "secondValue"):
        with new_pipeline(backend="in_process") as pipeline:
            pipeline.run(connect, ingest(pipeline, a=1), {"api_key": version, "url": version})
    rows = read_table("steps").to_dicts()
    for index, row in enumerate(row for row in rows if row["operation"] == "connect"):
        key, url = make_secret(f"stored{index}"), f"ftp://me:{make_secret(f'old{index}')}@host/"
        row["params"] = json.dumps({"api_key": key, "url": url})
        row["metadata"] = json.dumps({"error": f"refused {key}"})
        environment = {"env.TOKEN": make_secret(f"env{index}")}
        row["key_parts"] = json.dumps(json.loads(row["key_parts"]) | {"environment": environment})
    pl.DataFrame(rows, read_table("steps").schema).write_delta(
        delta_root / "steps", mode="overwrite"
    )

    run_cli(delta_root, ["diff"])
    assert f"refused {MASK}" in export_crate(delta_root, tmp_path / "crate").read_text()
    assert_no_secret_in_files(tmp_path / "crate")
    terminal = "".join(capfd.readouterr())
    assert "env.TOKEN" in terminal
    assert_no_secret(terminal)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql+psycopg://me:{}@db:5432/x",
        "redis://:{}@cache",
        "proxy me:{}@proxy.invalid:3128 refused",
        "https://host/a?x=1&access_token={}&y=2",
        "https://host/a?X-Amz-Signature={}",
        "Server=db;Uid=me;Password={};Encrypt=yes",
        "Driver={{ODBC}};Server=h;UID=me;PWD={};",
        "PWD={};DSN=warehouse",
        "cannot open 'DSN=warehouse;Pwd={}' after 3 attempts",
        "jdbc:sqlserver://h:1433;user=me;password={};encrypt=true",
        "jdbc:mysql://h/db?user=me&pwd={}&ssl=true",
        "host=db password='{}' dbname=x",
        "export HF_TOKEN={}",
        '{{"clientSecret": "{}", "n": 1}}',
        "['tool', '--api-key', '{}']",
        "tool --password {} input.txt",
        "Proxy-Authorization: Basic {}",
        "x-api-key: {}",
        "-----BEGIN RSA PRIVATE KEY-----{}-----END RSA PRIVATE KEY-----",
    ],
)
@pytest.mark.parametrize("value", ["unregistered9", "p4ss/w@rd"])
def test_an_unregistered_secret_is_recognised_by_its_position(template, value):
    assert redact_text(template.format(value)) == template.format(MASK)


@pytest.mark.parametrize(
    "text",
    [
        "docker://ubuntu:22.04@sha256:0123456789abcdef",
        "ubuntu:22.04@sha256:0123456789abcdef",
        "http://localhost:8080/users/@me",
        "ssh://git@host/repository and mailto:me@host.invalid",
        "SyntaxError: unexpected token: identifier",
        "KeyError: 'password'",
        "error: --token is required, and so is --password",
        "usage: tool --api-key API_KEY",
        "connect(password=self.password, token=read_token())",
        "def connect(password: str, api_key: SecretStr) -> None:",
        'url = f"postgres://{user}:{password}@{host}"',
        "{'token': 'the', 'eos_token': '</s>', 'key': 'sample'}",
        "max_tokens=100 token_count=12345678 sort_key=score password=None",
        "PWD=/some/directory OLDPWD=/other",
        "USER=me;PWD=/some/directory;SHELL=/bin/sh",
        "pwd = os.getcwd(); PWD=$(pwd)",
        'dsn = f"Driver={driver};UID={user};PWD={password};"',
        "cache miss key=0123456789abcdef0123456789abcdef",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert redact_text(text) == text


@pytest.mark.parametrize(
    ("template", "password"),
    [
        ("Driver={ODBC};Server=h;UID=me;PWD=%s;", "lettersonly"),
        ("Driver={ODBC};Server=h;UID=me;PWD=%s;", "/starts4slash"),
        ("Driver={ODBC};Pwd=%s;UID=me", "{semi;colon}"),
        ("Driver={ODBC};Pwd=%s;UID=me", "{Braced42}"),
        ("Driver={ODBC};Password=%s", "{brace}};inside}"),
        ("Data Source=h; User ID=me; Password=%s; Encrypt=True", "two words7"),
        ("Data Source=h;User ID=me;Password=%s", "last two7"),
        ("Server=h;Password=%s;", "call(me'7"),
        ('Server=h;Password="%s";Encrypt=True', 'semi;""quote'),
        ("Server=h;Pwd='%s'", "semi;quote7"),
        ("jdbc:oracle:thin:me/%s@h:1521/service", "tiger2027"),
    ],
)
def test_the_password_of_a_connection_string_is_masked(template, password):
    dsn, expected = template % password, template % MASK
    assert redact_text(f"refused:\n{dsn}\nretrying") == f"refused:\n{expected}\nretrying"
    assert redact_value({"dsn": dsn}) == redact_value({"dsn": expected}) == {"dsn": expected}
    register_secrets({"dsn": dsn})
    assert redact_text(f"bad login {password.strip('{}')}") == f"bad login {MASK}"


def test_only_values_with_secret_names_are_masked():
    ordinary = {
        "key": "sample",
        "sort_key": "0123456789abcdef01234567",
        "text_key": "article_body_cleaned_v2",
        "max_tokens": "100",
        "tokens": ["the", "cat"],
        "tokenizer": "bert-base-uncased",
        "pad_token": "padding",
        "token_count": 123456,
        "api_key_env": "OPENAI_API_KEY",
        "password_file": "pw.txt",
        "use_auth_token": True,
        "password": None,
        "first_pass": "coarse",
        "author": "somebody",
        "PWD": "/home/somebody",
        "GOOGLE_APPLICATION_CREDENTIALS": __file__,
    }
    assert redact_value(ordinary) == ordinary
    names = ["apiKey", "token", "HF_TOKEN", "PGPASSWORD", "db_pass", "AWS_SECRET_ACCESS_KEY"]
    names += ["pwd", "PWD"]
    assert redact_value(dict.fromkeys(names, "x")) == dict.fromkeys(names, MASK)
    generated = dict.fromkeys(["key", "vendor_key", "TOKEN_PROD"], "9fK2mQ7xLp4Rt8Zw3N")
    assert redact_value(generated | {"password": 123456}) == dict.fromkeys(
        [*generated, "password"], MASK
    )


def test_a_short_secret_is_masked_only_at_word_boundaries():
    register_secrets(SecretStr("e"), SecretStr("quux"))
    assert redact_text("e: user quux, quuxes") == f"e: user {MASK}, quuxes"
    assert redact_value({"label": "quux"}) == {"label": "quux"}


def test_a_truncated_secret_is_masked():
    secret = make_secret("truncated")
    register_secrets(SecretStr(secret))
    text = f"{secret[9:]} got '{secret[:8]}...{secret[-7:]}' and {secret[:12]}"
    assert redact_text(text) == f"{MASK} got '{MASK}...{MASK}' and {MASK}"
