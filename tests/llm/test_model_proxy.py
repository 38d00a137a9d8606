"""The model proxy as a user-defined operator sees it, against a fake server on loopback."""

import base64
import json
import threading
import time
import traceback
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pyarrow as pa
import pytest
from fake_models import (
    KEY,
    KEY_VARIABLE,
    OVERFLOW,
    ModelServer,
    build_answer_response,
    build_error_response,
)

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.manifest import OperatorManifest
from artisan_dagster.rows.steps.model_session import open_model_proxy
from artisan_dagster.rows.table import keys

MANIFEST = OperatorManifest(
    name="asker",
    version="1",
    kind="filter",
    params_schema={
        "type": "object",
        "properties": {"min_score": {"type": "number"}, "topic": {"type": "string"}},
        "additionalProperties": False,
    },
    thresholds=[{"param": "min_score", "statistic": "score", "drop_when": "below"}],
    resources={"endpoint_role": "judge"},
)
SHORT_RETRY_AFTER = {"retry_after_ms": 1}


@pytest.fixture
def open_proxy(model_server, tmp_path):
    @contextmanager
    def start(*texts, params=None, settings=None, **options):
        rows = keys.assign_identities(pa.table({"text": list(texts)}), ["text"])
        endpoint = model_server.endpoint(**settings or {})
        with open_model_proxy(
            endpoint, MANIFEST, params or {}, rows, cache_dir=tmp_path, **options
        ) as proxy:
            yield proxy, rows

    return start


@pytest.fixture
def chat(open_proxy):
    def send_chat(*texts, max_tokens=100, **options):
        with open_proxy(*texts, **options) as (proxy, rows):
            replies = proxy.chat(rows, rows["text"], max_tokens=max_tokens)
        return [reply.text or reply.refusal for reply in replies]

    return send_chat


@pytest.fixture
def read_records(tmp_path):
    def read():
        lines = (
            line for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines()
        )
        return sorted(map(json.loads, lines), key=lambda entry: entry["time"])

    return read


def post_chat(proxy, content, token=None, headers=None, **fields):
    """Call the proxy like an OpenAI client, and return the status and the JSON body."""
    body = {"model": proxy.model, "messages": [{"role": "user", "content": content}], **fields}
    headers = {"Authorization": f"Bearer {token or proxy.token}", **(headers or {})}
    request = Request(f"{proxy.base_url}/chat/completions", json.dumps(body).encode(), headers)
    try:
        with build_opener(ProxyHandler({})).open(request) as response:
            return response.status, json.load(response)
    except HTTPError as refusal:
        return refusal.code, json.load(refusal)


def test_out_of_order_replies_are_matched_to_their_rows(model_server, chat, read_records):
    last_received = threading.Event()

    def script(prompt, attempt):
        if prompt == "first":
            assert last_received.wait(20)
        if prompt == "last":
            threading.Timer(0.1, last_received.set).start()
        return OVERFLOW if prompt == "long" else None

    model_server.script = script
    assert chat("first", "long", "last") == ["first #2", "context_overflow", "last #1"]
    rows = keys.assign_identities(pa.table({"text": ["first", "long", "last"]}), ["text"])
    outcomes = {entry["row_key"]: entry["outcome"] for entry in read_records()}
    assert [outcomes[key] for key in rows["_dw_row_key"].to_pylist()] == [
        "answered",
        "refused",
        "answered",
    ]


def test_duplicate_rows_are_separate_cached_requests(model_server, chat):
    first = chat("same", "same", "same")
    assert len(set(first)) == 3
    assert chat("same", "same", "same", "same") == [*first, "same #4"]


def test_repeating_a_request_draws_a_second_sample(model_server, open_proxy):
    for _ in range(2):
        with open_proxy("a") as (proxy, rows):
            votes = [proxy.chat(rows, ["a"])[0].text for _ in range(2)]
        assert votes == ["a #1", "a #2"]


@pytest.mark.parametrize(
    ("change", "is_cache_miss"),
    [
        ({"settings": {"model": "tiny-2"}}, True),
        ({"settings": {"extra_body": {"seed": 1}}}, True),
        ({"settings": {"revision": "b"}}, True),
        ({"max_tokens": 5}, True),
        ({"params": {"topic": "x"}}, True),
        ({"params": {"min_score": 0.5}}, False),
        ({"settings": {"max_parallel": 1, "timeout_seconds": 5}}, False),
    ],
)
def test_a_reply_is_reused_only_for_the_same_request(chat, change, is_cache_miss):
    chat("a")
    assert chat("a", **change) == ["a #2" if is_cache_miss else "a #1"]


def test_skip_cache_resends_and_the_newest_reply_is_reused(chat):
    assert chat("a", step_id="one") == ["a #1"]
    assert chat("a", step_id="two", skip_cache=True) == ["a #2"]
    assert chat("a", step_id="two", skip_cache=True) == ["a #2"]  # A retry within that step.
    assert chat("a", step_id="three") == ["a #2"]


def test_a_truncated_line_loses_only_its_reply(chat, tmp_path):
    chat("a", "b", settings={"max_parallel": 1})
    (file,) = tmp_path.rglob("*.jsonl")
    file.write_bytes(file.read_bytes()[:-20])
    assert chat("a", "b") == ["a #1", "b #3"]


@pytest.mark.parametrize(
    "response",
    [
        build_error_response(429, **SHORT_RETRY_AFTER),
        build_error_response(500, **SHORT_RETRY_AFTER),
        (502, b"<html>Bad gateway</html>", {"retry-after-ms": 1}),
        (200, b"<html>Sign in</html>", {"retry-after-ms": 1}),
        (200, {"error": {"message": "The provider is down."}}, {"retry-after-ms": 1}),
    ],
)
def test_a_transient_error_is_retried(model_server, chat, read_records, response):
    model_server.script = lambda prompt, attempt: response if attempt < 3 else None
    assert chat("a") == ["a #1"]
    assert [(entry["attempts"], entry["status"]) for entry in read_records()] == [(3, 200)]


@pytest.mark.parametrize("as_date", [False, True])
def test_a_retry_waits_for_retry_after(model_server, chat, as_date):
    retry_time, times = int(time.time()) + 2, []

    def script(prompt, attempt):
        times.append(time.time())
        retry_after = formatdate(retry_time, usegmt=True) if as_date else retry_time - times[0]
        return build_error_response(429, Retry_After=retry_after) if attempt == 1 else None

    model_server.script = script
    chat("a")
    assert len(times) == 2 and times[1] >= retry_time - 0.01


def test_a_429_counts_no_attempt_while_other_requests_succeed(model_server, chat):
    others = [str(number) for number in range(6)]
    semaphore = threading.Semaphore(0)

    def script(prompt, attempt):
        if prompt != "limited":
            assert semaphore.acquire(timeout=20)
        elif attempt <= len(others):
            semaphore.release()
            time.sleep(0.2)
            return build_error_response(429, **SHORT_RETRY_AFTER)

    model_server.script = script
    assert chat("limited", *others, settings={"max_attempts": 4})[0] == "limited #7"


@pytest.mark.parametrize(
    ("response", "code", "attempt_count"),
    [
        (build_error_response(500, **SHORT_RETRY_AFTER), "endpoint_unavailable", 8),
        (build_error_response(429, Retry_After=86400), "endpoint_unavailable", 1),
        (build_error_response(429, code="insufficient_quota"), "endpoint_unavailable", 1),
        (build_error_response(403), "endpoint_unauthorized", 1),
        (build_error_response(404, "No such model."), "endpoint_rejected", 1),
        (build_error_response(400, "Unsupported value: temperature."), "endpoint_rejected", 1),
        (
            build_error_response(413, "Over the limit per minute.", "rate_limit_exceeded"),
            "endpoint_rejected",
            1,
        ),
        (
            build_error_response(400, "The maximum context length is 64 tokens."),
            "endpoint_rejected",
            1,
        ),
        (
            build_error_response(422, "Bad field. Input: maximum context length is 999"),
            "endpoint_rejected",
            1,
        ),
    ],
)
def test_an_error_unrelated_to_the_row_fails_the_call(
    model_server, chat, response, code, attempt_count
):
    model_server.script = lambda prompt, attempt: response
    with pytest.raises(OperatorError) as raised:
        chat("maximum context length is 999")
    assert (raised.value.code, len(model_server.requests)) == (code, attempt_count)


@pytest.mark.parametrize(
    ("response", "refusal"),
    [
        (OVERFLOW, "context_overflow"),
        (build_error_response(400, "Too long.", "context_length_exceeded"), "context_overflow"),
        (build_error_response(400, "Flagged.", "content_filter"), "content_filter"),
        ((413, b"Request Entity Too Large", {}), "request_too_large"),
        (build_answer_response("Well,", "content_filter"), "content_filter"),
        (build_answer_response(None, "length"), "empty_reply"),
    ],
)
def test_a_refusal_affects_only_its_row(model_server, chat, response, refusal):
    model_server.script = lambda prompt, attempt: response if prompt == "bad" else None
    assert chat("bad", "good", " ") == [refusal, "good #1", "empty_prompt"]
    assert model_server.tries == {"bad": 1, "good": 1}


def test_a_timeout_or_connection_error_fails_the_call(model_server, chat):
    release = threading.Event()
    model_server.script = lambda prompt, attempt: release.wait(20) and None
    with pytest.raises(OperatorError, match=r"endpoint_unavailable.*timed out"):
        chat("a", settings={"max_attempts": 1, "timeout_seconds": 0.1})
    release.set()
    model_server.__exit__()
    with pytest.raises(OperatorError, match=r"endpoint_unavailable.*Cannot connect"):
        chat("a", settings={"max_attempts": 1})


def test_an_error_stops_new_requests_and_caches_those_in_flight(model_server, chat):
    slow_received = threading.Event()

    def script(prompt, attempt):
        if prompt == "slow":
            slow_received.set()
            time.sleep(0.3)
        return (
            build_error_response(400)
            if prompt == "bad" and attempt == 1 and slow_received.wait(20)
            else None
        )

    model_server.script = script
    with pytest.raises(OperatorError, match="endpoint_rejected"):
        chat("slow", "bad", "later", settings={"max_parallel": 2})
    assert model_server.tries == {"slow": 1, "bad": 1}
    assert chat("slow", "bad", "later")[0] == "slow #1"


def test_an_operator_cannot_suppress_an_endpoint_error(model_server, open_proxy):
    model_server.key = "another"
    with pytest.raises(OperatorError, match="endpoint_unauthorized"), open_proxy("a") as (proxy, _):
        assert (
            post_chat(proxy, "a")[0] == 400
        )  # The operator continues, as if only this row had failed.


def test_cancelling_does_not_wait_for_the_server(model_server, chat):
    received, release = threading.Event(), threading.Event()
    model_server.script = lambda prompt, attempt: received.set() or (release.wait(60) and None)
    with pytest.raises(OperatorError, match="cancelled"):
        chat("a", cancelled=received.is_set)
    assert not model_server.answered
    release.set()


def test_only_the_steps_token_is_accepted(model_server, open_proxy, read_records):
    with open_proxy("a") as (other_proxy, _), open_proxy("a") as (proxy, rows):
        assert proxy.base_url.startswith("http://127.0.0.1:")
        assert [post_chat(proxy, "a", token)[0] for token in (KEY, other_proxy.token)] == [401, 401]
        assert not model_server.requests
        status, body = post_chat(proxy, "a", headers=proxy.headers(rows)[0])
    assert (status, body["choices"][0]["message"]["content"]) == (200, "a #1")
    assert read_records()[0]["row_key"] == rows["_dw_row_key"][0].as_py()


@pytest.mark.parametrize("override", [{"model": "tiny-expensive"}, {"stream": True}])
def test_a_request_cannot_override_the_model_or_request_a_stream(
    model_server, open_proxy, override
):
    with pytest.raises(OperatorError, match="override_conflict"), open_proxy("a") as (proxy, _):
        post_chat(proxy, "a", **override)
    assert not model_server.requests


def test_a_marker_is_stripped_and_text_that_looks_like_one_is_not(model_server, open_proxy):
    with open_proxy("a", "b") as (other_proxy, _), open_proxy("a", "b") as (proxy, rows):
        lookalike = other_proxy.markers(rows)[1] + "text"
        post_chat(proxy, [{"type": "text", "text": proxy.markers(rows)[0] + lookalike}])
        post_chat(proxy, lookalike)
        marked_reply, unmarked_reply = proxy.marked_replies(rows)
    assert model_server.answered == [lookalike, lookalike]
    assert (marked_reply.text, unmarked_reply) == (f"{lookalike} #1", None)


def test_a_multi_row_embeddings_request_is_cached(model_server, open_proxy):
    model_server.script = lambda prompt, attempt: (200, {"data": [{"embedding": [0.5]}] * 2}, {})
    for _ in range(2):
        with open_proxy("a", "b") as (proxy, _):
            (reply,) = proxy.post("embeddings", None, [{"input": ["a", "b"]}])
        assert reply.body["data"][1]["embedding"] == [0.5]
    assert len(model_server.requests) == 1


def test_the_key_does_not_follow_a_redirect(model_server, chat):
    with ModelServer() as redirect_target:
        target = f"{redirect_target.base_url}/chat/completions"
        model_server.script = lambda prompt, attempt: build_error_response(307, Location=target)
        with pytest.raises(OperatorError, match="never follows a redirect"):
            chat("a")
    assert not redirect_target.requests


def test_an_http_request_bypasses_the_network_proxy(model_server, chat, monkeypatch):
    with ModelServer() as proxy:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, proxy.base_url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert chat("a") == ["a #1"]
    assert not proxy.requests


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_an_https_proxy_is_used_and_its_password_is_redacted(
    chat, read_records, monkeypatch, scheme
):
    authorizations = []

    class RefusingProxy(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            authorizations.append(self.headers["Proxy-Authorization"])
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), RefusingProxy) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        address = f"127.0.0.1:{proxy.server_port}"
        monkeypatch.setenv("https_proxy", f"{scheme}me:tunnel%2Fphrase@{address}")
        monkeypatch.setenv("no_proxy", "unused.invalid")
        with pytest.raises(OperatorError, match=f"403.*{address}") as raised:
            chat("a", settings={"base_url": f"https://{address}/v1", "max_attempts": 1})
    assert authorizations == [f"Basic {base64.b64encode(b'me:tunnel/phrase').decode()}"]
    assert "phrase" not in raised.value.message + json.dumps(read_records())


@pytest.mark.parametrize(
    "echo",
    [
        build_error_response(401, f"Incorrect key {KEY}"),
        build_error_response(401, "x" * 480 + KEY),
        (401, json.dumps({"detail": KEY}).replace("/", "\\/").replace("7", "\\u0037").encode(), {}),
        (400, f"<pre>Authorization: Bearer {KEY}</pre>".encode(), {}),
        build_error_response(302, Location=f"/login?key={KEY.replace('/', '%2F')}"),
        build_error_response(400, f"Too long for {KEY}", "context_length_exceeded"),
        build_answer_response(f"You sent {KEY}"),
    ],
)
def test_an_echoed_api_key_is_masked(model_server, chat, read_records, echo):
    model_server.script = lambda prompt, attempt: echo
    try:
        visible_text = str(chat("a"))
    except OperatorError as raised:
        visible_text = "".join(traceback.format_exception(raised)) + str(raised.details)
    visible_text += json.dumps(read_records())
    assert "[key]" in visible_text and KEY[8:14] not in visible_text


def test_the_key_comes_from_the_variable_or_else_from_the_file(
    model_server, chat, monkeypatch, tmp_path
):
    monkeypatch.delenv(KEY_VARIABLE)
    with pytest.raises(OperatorError, match=f"endpoint_unconfigured.*{KEY_VARIABLE} is not set"):
        chat("a")
    (tmp_path / "key").write_text(f"{KEY}\n")
    assert chat("a", settings={"api_key_file": tmp_path / "key"}) == ["a #1"]


def test_a_lone_surrogate_in_a_reply_is_replaced(model_server, chat):
    model_server.script = lambda prompt, attempt: build_answer_response("cut \ud83d", "length")
    assert chat("a") == chat("a") == ["cut ?"]
