"""Fails if `os.environ` changes its private storage."""

import os

from artisan_dagster.worker.os_internals import get_raw_environment


def test_the_raw_environment_tracks_os_environ(monkeypatch):
    environment = get_raw_environment()
    monkeypatch.setenv("RAW_ENVIRONMENT_TEST", "1")
    assert environment[b"RAW_ENVIRONMENT_TEST"] == b"1"
    assert environment == dict(os.environb)
