"""A fake OpenAI-compatible server on loopback, whose responses a test can script."""

import json
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl

from artisan_dagster import Endpoint

KEY = "sk-test/7Qx9Lm2Vb8Zr4Tn6Hc1"
KEY_VARIABLE = "TEST_MODEL_KEY"


def build_answer_response(text, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}, {}


def build_error_response(status, message="Request failed.", code=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return status, {"error": {"message": message, "code": code}}, headers


OVERFLOW = build_error_response(
    400, "This model's maximum context length is 4096 tokens. You sent 9000."
)


class ModelServer(ThreadingHTTPServer):
    """Answers `<prompt> #<n>`, where n counts the answers, so that each is unique.

    `script(prompt, attempt)` may return another response, as (status, body, headers). `tries` counts
    the requests by prompt. A wrong API key is rejected with a message that echoes it.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.key, self.script = KEY, lambda prompt, attempt: None
        self.requests, self.answered = [], []
        self.tries, self.lock = Counter(), threading.Lock()
        self.base_url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def settings(self, **overrides):
        return {
            "base_url": self.base_url,
            "model": "tiny",
            "api_key_env": KEY_VARIABLE,
            **overrides,
        }

    def endpoint(self, **overrides):
        return Endpoint(**self.settings(**overrides))

    def build_response(self, authorization, body):
        prompt = body["messages"][-1]["content"] if "messages" in body else str(body["input"])
        with self.lock:
            self.requests.append(body)
            self.tries[prompt] += 1
            attempt = self.tries[prompt]
        if authorization != f"Bearer {self.key}":
            return build_error_response(401, f"Incorrect API key provided: {authorization}")
        if not body["model"].startswith("tiny"):
            return build_error_response(
                404, f"The model {body['model']} does not exist.", "model_not_found"
            )
        if scripted := self.script(prompt, attempt):
            return scripted
        with self.lock:
            self.answered.append(prompt)
            return build_answer_response(f"{prompt} #{len(self.answered)}")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # Some tests kill the client.
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, reply, headers = self.server.build_response(self.headers["Authorization"], body)
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def find_files_with_key(*directories):
    """Return the files that contain `KEY`. Parquet is compressed, so its values are searched too."""

    def contains_key(content):
        if KEY.encode() in content:
            return True
        if not content.startswith(b"PAR1"):
            return False
        rows = pl.read_parquet(content).rows()
        inner = (value for row in rows for value in row if isinstance(value, bytes))
        return KEY in repr(rows) or any(map(contains_key, inner))

    files = [path for directory in directories for path in directory.rglob("*") if path.is_file()]
    assert files
    return [path for path in files if contains_key(path.read_bytes())]
