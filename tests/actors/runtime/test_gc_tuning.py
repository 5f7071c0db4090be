import gc

import pytest
from callboard import App, Client, Engine, RemoteWorker
from callboard.actors.runtime.gc_tuning import THRESHOLDS, relaxed_collector

from tests.transport.rpc.rig import KEY, WORKER, server_on


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    """An engine that another test keeps open must not count as a user."""
    monkeypatch.setattr("callboard.actors.runtime.gc_tuning._users", 0)
    monkeypatch.setattr("callboard.actors.runtime.gc_tuning._replaced", None)
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


def test_pythons_defaults_come_back_when_the_last_engine_closes():
    gc.set_threshold(2000, 10, 10)
    default = gc.get_threshold()
    with relaxed_collector():
        with relaxed_collector():
            pass
        assert gc.get_threshold()[:2] == THRESHOLDS[:2]
    assert gc.get_threshold() == default


@pytest.fixture
def app():
    app = App()
    app.task(name="nothing")(lambda: None)
    return app


def tuned():
    return gc.get_threshold()[:2] == THRESHOLDS[:2]


async def test_only_an_engine_that_leads_or_works_tunes(tmp_path, app):
    gc.set_threshold(2000, 10, 10)
    store = tmp_path / "store.db"
    async with Engine(store):
        assert tuned()
    async with Engine(store, app, tune_gc=False), Engine(store):
        assert not tuned()
        async with Engine(store, app):
            assert tuned()
        assert not tuned()


async def test_a_remote_worker_tunes_unless_told_not_to_and_a_client_never_does(app):
    gc.set_threshold(700, 5, 10)  # The server's engine leaves these alone.
    async with server_on(":memory:") as server:
        gc.set_threshold(2000, 10, 10)
        async with Client(server.url, KEY), RemoteWorker(server.url, WORKER, app, tune_gc=False):
            assert not tuned()
            async with RemoteWorker(server.url, WORKER, app):
                assert tuned()


def test_a_programs_own_thresholds_are_left_alone():
    gc.set_threshold(700, 5, 10)
    with relaxed_collector():
        assert gc.get_threshold()[:2] == (700, 5)
