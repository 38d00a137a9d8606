"""The requests that the server rejects, and where its credentials may appear."""

import json
import os
import pty
import re
import stat
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import httpx2
import psutil
import pytest
from repository import ROOT
from sample_store import SCRIPT, TABLE
from server_process import ARTISAN

from artisan_dagster.rows.registry.allowlist import Allowlist
from artisan_dagster.rows.registry.screen_url import build_screen_url

pytestmark = pytest.mark.slow

PREVIEW = "/operators/length_band/1/preview"
CHANGE = {
    "distribution": "misbehaving-ops",
    "distribution_version": "1.0",
    "entry_point": "misbehaving",
    "reason": "Because.",
}


def get_error(response):
    return response.status_code, response.json()["code"]


@pytest.mark.parametrize("token", [None, "wrong"])
def test_every_route_needs_a_token(server, token):
    paths = server.agent.get(f"{server.url}/openapi.json").json()["paths"]
    assert len(paths) >= 14
    with server.create_client(token) as client:
        for path, methods in paths.items():
            for method in methods:
                response = client.request(method, server.url + path)
                assert get_error(response) == (401, "unauthorized")


@pytest.mark.parametrize(
    ("header", "value", "code"),
    [
        ("Origin", "https://example.com", "origin_forbidden"),
        ("Origin", "http://127.0.0.1:1", "origin_forbidden"),
        ("Origin", "null", "origin_forbidden"),
        ("Host", "example.com", "host_forbidden"),
        ("Host", "localhost.example.com:80", "host_forbidden"),
    ],
)
def test_a_foreign_origin_or_host_is_rejected_even_with_the_key(server, header, value, code):
    for url in ("/operators", f"{server.url}/"):
        assert get_error(server.person.get(url, headers={header: value})) == (403, code)
    assert server.person.get("/operators", headers={"Origin": server.url}).status_code == 200


def test_the_server_listens_on_loopback_only(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_only_the_person_changes_the_allowlist(server, project):
    before = Allowlist(project.store).read_history()
    for route in ("/operators/allowlist", "/operators/allowlist/revoke"):
        assert get_error(server.agent.post(route, json=CHANGE)) == (403, "agent_forbidden")
        blank, absent = CHANGE | {"reason": " "}, CHANGE | {"distribution_version": "2.0"}
        assert get_error(server.person.post(route, json=blank)) == (422, "reason_required")
        assert get_error(server.person.post(route, json=absent)) == (
            404,
            "entry_point_not_installed",
        )
    assert Allowlist(project.store).read_history() == before
    assert server.agent.get("/operators/allowlist").json()["entry_points"][0]["allowed"]

    newest = server.person.post("/operators/allowlist", json=CHANGE).json()["history"][0]
    assert newest["reason"] == "Because."
    assert newest["changed_by"] == server.person.get("/session").json()["user"]


def test_paths_outside_the_roots_are_rejected(server, project):
    data = project.corpus.parent
    (data / "link.jsonl").symlink_to(project.secret)
    (data / "nest").mkdir()
    (data / "nest" / "away").symlink_to(project.secret.parent)
    (data / "inside.jsonl").symlink_to(project.corpus)
    outside = [
        project.secret,
        project.secret.with_name("absent.jsonl"),
        data / ".." / "data-private" / "corpus.jsonl",
        data / "link.jsonl",
        data / "nest" / "away" / "corpus.jsonl",
        Allowlist(project.store).path,
        f"{project.corpus}\0",
    ]
    for path in map(str, outside):
        response = server.agent.post(PREVIEW, json={"input": {"source_id": path}})
        assert get_error(response) == (403, "path_forbidden")
    for path in map(str, [*outside, data / "nest"]):
        params = {"params": {"file": path}}
        response = server.agent.post(
            "/operators/misbehaving/1/preview", json={"input": TABLE, **params}
        )
        assert get_error(response) == (403, "path_forbidden")
        recipe = {"recipe": {"steps": [{"operator": "misbehaving@1", **params}]}}
        checks = {
            "misbehaving/1/validate": params,
            "validate-recipe": recipe,
            "upgrade-plan": recipe,
        }
        for route, body in checks.items():
            response_text = server.agent.post(f"/operators/{route}", json=body).text
            assert "path_forbidden" in response_text and "the secret" not in response_text

    body = {"input": TABLE, "params": {"benchmark": str(project.secret)}}
    response = server.agent.post("/operators/decontaminate/1/statistics", json=body)
    assert get_error(response) == (403, "path_forbidden")

    inside = {"params": {"file": str(data / "inside.jsonl")}}
    assert "twice" in server.agent.post("/operators/misbehaving/1/validate", json=inside).text
    listed = server.agent.get("/inputs", params={"kind": "file"}).json()["inputs"]
    assert [item["label"] for item in listed] == ["data/corpus.jsonl", "data/inside.jsonl"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (json.dumps({"params": {"x": "x" * (1 << 20)}}), (413, "body_too_large")),
        (iter([b"{}"]), (411, "length_required")),
        ("{", (422, "request_invalid")),
        (b"\xff", (400, "request_invalid")),
        ('{"params": {"\\ud800": 1}}', (422, "request_invalid")),
        ('{"params": {"x": ' + "[" * 400 + "]" * 400 + "}}", (422, "request_invalid")),
        ("[" * 100_000, (400, "request_invalid")),
    ],
    ids=["large", "chunked", "truncated", "binary", "surrogate", "nested", "deep"],
)
def test_a_bad_body_is_rejected(server, body, expected):
    headers = {"Content-Type": "application/json"}
    response = server.agent.post("/operators/length_band/1/validate", content=body, headers=headers)
    assert get_error(response) == expected


def test_row_text_is_only_ever_json_and_the_page_may_run_only_its_own_scripts(server):
    response = server.agent.post(PREVIEW, json={"input": TABLE, "wait_seconds": 60})
    assert response.json()["examples"]["kept"][0]["excerpt"] == SCRIPT
    assert response.headers["content-type"] == "application/json"
    assert response.headers["x-content-type-options"] == "nosniff"
    page = httpx2.get(f"{server.url}/?operator=length_band", trust_env=False)
    assert page.status_code == 200 and page.headers["referrer-policy"] == "no-referrer"
    assert page.headers["content-security-policy"].startswith(
        "default-src 'none'; script-src 'self';"
    )
    assert get_error(server.agent.get("/absent")) == (404, "not_found")


def test_the_key_is_in_no_file_and_no_response(server, project):
    routes = ["/session", "/operators", "/operators/allowlist", f"{server.url}/openapi.json"]
    response_text = "".join(server.person.get(route).text for route in routes)
    assert server.person_key not in response_text and server.agent_token not in response_text
    files = {path: path.read_bytes() for path in project.store.rglob("*") if path.is_file()}
    assert not any(server.person_key.encode() in content for content in files.values())
    (token,) = (path for path, content in files.items() if server.agent_token.encode() in content)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (token, token.parent)] == [0o600, 0o700]


@pytest.mark.parametrize("terminal", [True, False])
def test_the_key_is_shown_on_a_terminal_and_kept_out_of_a_log(tmp_path, terminal):
    read_descriptor, write_descriptor = pty.openpty() if terminal else os.pipe()
    command = [*ARTISAN, "serve", "--port=0", f"--store={tmp_path}"]
    with (
        subprocess.Popen(command, stdout=write_descriptor) as process,
        open(read_descriptor) as output,
    ):
        os.close(write_descriptor)
        try:
            url, key = re.search(r"(http://\S+?)/(?:#key=(\S+))?$", output.readline()).groups()
            headers = {"Authorization": f"Bearer {key}"}
            session = httpx2.get(f"{url}/api/v1/session", headers=headers, trust_env=False).json()
        finally:
            process.terminate()
            process.wait()
    assert session.get("role") == ("person" if terminal else None)


def test_a_link_encodes_only_the_selection():
    link = urlsplit(build_screen_url("length_band", "1", "ab12", {"column": "a&b) #c"}))
    assert not link.fragment and not set("() ") & set(link.query)
    assert parse_qs(link.query) == {
        "operator": ["length_band"],
        "version": ["1"],
        "table": ["ab12"],
        "params": ['{"column":"a&b) #c"}'],
    }


def test_openapi_and_the_manual_list_the_same_routes(server):
    paths = server.agent.get(f"{server.url}/openapi.json").json()["paths"]
    served = {
        f"{method.upper()} {path.removeprefix('/api/v1').replace('{preview_id}', '{id}')}"
        for path, methods in paths.items()
        for method in methods
    }
    page = (ROOT / "docs" / "operators-server.md").read_text()
    assert served == set(re.findall(r"`((?:GET|POST) /[^`]*)`", page))


def test_schemathesis_finds_no_server_error(server, project, tmp_path):
    """Fuzz once unconstrained, and once with a real operator so that bodies pass the lookup."""
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    real_operator_config = '[parameters]\n"path.name" = "length_band"\n"path.version" = "1"\n'
    real_operator_config += '"body.input" = { table_id = "corpus/read" }\n'
    real_operator_config += '"body.params" = {}\n'
    existing_previews = set(project.store.glob("operators/*/previews/*.json"))
    for config in ("", real_operator_config):
        (tmp_path / "schemathesis.toml").write_text(config)
        completed = subprocess.run(
            [
                *(
                    sys.executable,
                    "-c",
                    "from schemathesis.cli import schemathesis as main; main()",
                ),
                *("run", f"{server.url}/openapi.json", "--checks", checks, "--seed=1"),
                *("--max-examples=30", "--phases=coverage,fuzzing", "--suppress-health-check=all"),
                *("--header", f"Authorization: Bearer {server.person_key}"),
            ],
            cwd=tmp_path,
            env=os.environ | {"NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        print(completed.stdout)
        assert completed.returncode == 0, completed.stderr
        assert re.search(r"Tested: 1[5-9]", completed.stdout)
    assert set(project.store.glob("operators/*/previews/*.json")) - existing_previews
