from datetime import UTC, datetime, timedelta
from random import Random

from callboard.actors.service.base import earliest_shown_as
from callboard.actors.service.view_builders import moment


def test_a_window_of_one_microsecond_holds_exactly_what_is_shown_in_it():
    random = Random(1)
    for _ in range(20_000):
        time = random.uniform(1e9, 4e9)
        shown = moment(time)
        assert earliest_shown_as(shown) <= time < earliest_shown_as(shown + timedelta(microseconds=1))


def test_the_ends_of_the_calendar_are_valid_bounds():
    first, last = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
    assert earliest_shown_as(first) < 0 < 4e9 < earliest_shown_as(last)
