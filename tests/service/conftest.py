"""Fixtures for real servers and pip-installed plugins."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from plugin_packages import PluginSite
from sample_store import allow_misbehaving, run_recipe, write_corpus
from server_process import run_server


@pytest.fixture
def plugin_site(tmp_path):
    """A directory to pip-install plugins into, importable by this process and its children."""
    with PluginSite(tmp_path / "plugins").add_to_path() as site:
        yield site


@pytest.fixture
def start_server(plugin_site):
    """Start `artisan serve` on a free port. It is stopped after the test."""
    with ExitStack() as servers:
        yield lambda *args, **kwargs: servers.enter_context(run_server(*args, **kwargs))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A store with one table, a `--folder` directory, a secret outside it and an allowed plugin."""
    root = tmp_path_factory.mktemp("project")
    with PluginSite(root / "plugins").add_to_path() as site:
        store, corpus = root / "store", write_corpus(root / "data")
        secret = write_corpus(root / "data-private", ["the secret"])
        table = run_recipe(store, corpus, [])
        allow_misbehaving(site, store)
        yield SimpleNamespace(store=store, corpus=corpus, secret=secret, table=table, site=site)


@pytest.fixture(scope="module")
def server(project):
    """One server on `project` per test module. It must log no traceback and no credential."""
    with run_server(project.store, [project.corpus.parent]) as running:
        yield running
        log = running.log.read_text()
    assert not any(text in log for text in ("Traceback", running.person_key, running.agent_token))
