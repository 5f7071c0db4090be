import enum
from datetime import timedelta

import pytest
from callboard.workflow.errors import InvalidInput
from callboard.workflow.options import check_name, check_options, check_queue_name, seconds


def test_options_are_sorted_in_seconds_and_without_those_not_set():
    options = {"timeout": timedelta(milliseconds=250), "queue": None, "retry_delay": 2.0, "jitter": 1}
    assert repr(check_options(options)) == "(('jitter', 1.0), ('retry_delay', 2), ('timeout', 0.25))"
    assert check_options({}) == ()


@pytest.mark.parametrize(
    ("name", "accepted", "refused"),
    [
        ("max_retries", [0, 1000], [-1, 1001, 1.0, True, "3"]),
        ("priority", [-(2**31), 2**31 - 1], [2**31, 0.5]),
        ("timeout", [0.001, 86_400], [0, 86_401, float("nan"), float("inf"), "5", True]),
        ("retry_delay", [0, 2_592_000], [-0.1, 2_592_001, timedelta(days=31)]),
        ("retry_max_delay", [0, 2_592_000], [-1, 10**400]),
        ("jitter", [0, 1], [-0.1, 1.1, float("nan")]),
        ("backoff", ["fixed", "linear", "exponential"], ["Fixed", 1]),
        ("queue", ["q" * 128, "é"], ["", "a b", "a\tb", "a\xa0b", "é" * 65, 5]),
    ],
)
def test_each_option_has_its_range(name, accepted, refused):
    for value in accepted:
        assert check_options({name: value}) == ((name, value),)
    for value in refused:
        with pytest.raises(InvalidInput, match=f"^{name} "):
            check_options({name: value})


def test_an_unknown_option_gets_a_suggestion():
    with pytest.raises(InvalidInput, match="'retries'; did you mean 'max_retries'"):
        check_options({"retries": None})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("", "blank"),
        (" \n", "blank"),
        ("a\0", "NUL"),
        ("\udc80", "surrogate"),
        ("é" * 513, "1,024 bytes"),
        (3, "string"),
    ],
)
def test_a_name_that_cannot_be_stored_is_refused(name, cause):
    with pytest.raises(InvalidInput, match=f"^the name .*{cause}"):
        check_name(name, "the name")


def test_names_come_back_as_plain_strings():
    assert check_name("é" * 512, "it") == "é" * 512
    assert type(check_queue_name(enum.StrEnum("Queue", "io").io)) is str


def test_a_duration_always_fits_a_datetime():
    assert seconds(timedelta(days=365), "it") == 31_536_000
    with pytest.raises(InvalidInput, match="the delay must be from 0 to"):
        seconds(1e300, "the delay")
