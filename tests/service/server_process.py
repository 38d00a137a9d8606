"""Runs `artisan serve` in a subprocess, with an HTTP client for each role."""

import json
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2

ARTISAN = [sys.executable, "-m", "artisan_dagster.cli"]


@dataclass
class Server:
    url: str
    person_key: str
    agent_token: str
    process: subprocess.Popen
    log: Path

    def create_client(self, token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx2.Client(
            base_url=f"{self.url}/api/v1", headers=headers, timeout=90, trust_env=False
        )

    def __post_init__(self):
        self.agent, self.person = (
            self.create_client(self.agent_token),
            self.create_client(self.person_key),
        )


@contextmanager
def run_server(store, directories=(), options=()):
    directory_options = [f"--folder={directory}" for directory in directories]
    command = [*ARTISAN, "serve", f"--store={store}", "--port=0", "--json", "--show-key"]
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen(
            [*command, *directory_options, *options], stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        try:
            text = b""
            while not text.endswith(b"}\n"):
                line = process.stdout.readline()
                assert line, Path(log.name).read_text()
                text += line
            startup_info = json.loads(text)
            token = Path(startup_info["agent_token_file"]).read_text().strip()
            server = Server(
                startup_info["url"], startup_info["person_key"], token, process, Path(log.name)
            )
            with server.agent, server.person:
                yield server
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()
