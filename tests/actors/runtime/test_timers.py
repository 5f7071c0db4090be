from random import Random

import pytest
from callboard.actors.runtime.timers import Timers

from tests.actors.worker_rig import HandClock


@pytest.fixture
def clock():
    return HandClock()


@pytest.fixture
def timers(clock):
    timers = Timers(clock, lambda: None)
    timers.start()
    return timers


def test_timers_fire_on_time_and_in_order_behind_one_alarm_unless_cancelled(clock, timers):
    random, fired = Random(0), []
    times = [random.randrange(1, 500) for _ in range(3000)]
    made = [timers.at(at, lambda n: fired.append((clock.now(), n)), n) for n, at in enumerate(times)]
    for timer in made[::3] + made[1::3] + made[::3]:
        timers.cancel(timer)
    assert len(clock.alarms) == 1
    clock.advance(500)
    assert fired == sorted((at, n) for n, at in enumerate(times) if n % 3 == 2)
    assert not clock.alarms


def test_cancelled_timers_do_not_pile_up(timers):
    timers.at(10**6, print)
    for n in range(10_000):
        timers.cancel(timers.at(10**7 + n, print))
    assert len(timers._heap) <= 3


def test_an_action_can_set_and_cancel_timers(clock, timers):
    fired = []

    def first():
        for timer in doomed:
            timers.cancel(timer)
        timers.at(2, fired.append, "set by the first")

    timers.at(1, first)
    doomed = [timers.at(1, fired.append, "cancelled") for _ in range(5)]
    timers.at(3, fired.append, "last")
    clock.advance(3)
    assert fired == ["set by the first", "last"]


def test_a_crowd_is_fired_over_several_turns_except_at_the_start(clock):
    fired, turns = [], []
    timers = Timers(clock, lambda: turns.append(len(fired)))
    for n in range(5000):
        timers.at(n // 2500, fired.append, n)
    clock.advance(0.5)
    assert fired == []
    timers.start()
    clock.advance(1)
    assert turns == [2500, 3500, 4500, 5000]


def test_a_wall_clock_that_jumps_is_followed(clock, timers):
    fired = []
    timers.at(86_400, fired.append, "tomorrow")
    timers.at(100, fired.append, "soon")
    clock.now = lambda: clock.time - 1000
    clock.advance(500)
    assert fired == []
    clock.now = lambda: clock.time + 86_400
    clock.advance(60)
    assert fired == ["soon", "tomorrow"]


def test_nothing_fires_after_a_stop(clock, timers):
    timers.at(1, pytest.fail, "fired")
    timers.stop()
    timers.at(0.5, pytest.fail, "fired")
    assert not clock.alarms
