import gc

import pytest
from callboard.actors.runtime.gc_tuning import THRESHOLDS, relaxed_collector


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


def test_a_programs_own_thresholds_are_left_alone():
    gc.set_threshold(700, 5, 10)
    with relaxed_collector():
        assert gc.get_threshold()[:2] == (700, 5)
