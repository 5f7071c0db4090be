from random import Random

import pytest
from callboard.workflow.errors import IllegalTransition
from callboard.workflow.options import JobOptions
from callboard.workflow.state.job import Job, backoff
from callboard.workflow.state.outcome import Outcome


def new_job(**options):
    return Job("j", "t", "task", JobOptions(jitter=0, **options), 0, 0, "{}", None, "{}", "key")


def attempt(job, ending, now=100, **details):
    """Why the job was given up, if it was."""
    job.claim("w", 30, False, now)
    return job.fall_short(Outcome(job.id, job.deliveries, ending, **details), now, Random(0))[1]


@pytest.mark.parametrize(
    ("kind", "delays"),
    [("fixed", [2, 2, 2, 2, 2]), ("linear", [2, 4, 6, 8, 20]), ("exponential", [2, 4, 8, 16, 20])],
)
def test_backoff_grows_up_to_its_cap(kind, delays):
    options = JobOptions(retry_delay=2, retry_max_delay=20, backoff=kind, jitter=0)
    assert [backoff(options, retries, Random(0)) for retries in (0, 1, 2, 3, 1000)] == delays


def test_jitter_spreads_even_capped_delays_over_its_whole_range():
    options, random = JobOptions(retry_delay=60, retry_max_delay=100, jitter=0.25), Random(0)
    delays = [backoff(options, 9, random) for _ in range(1000)]
    assert 75 <= min(delays) < 76 and 124 < max(delays) <= 125


def test_failures_and_timeouts_spend_the_retries():
    job = new_job(max_retries=2, retry_delay=5)
    assert (attempt(job, "failed", error="first"), job.due_at) == (None, 105)
    assert (attempt(job, "timed_out", now=200), job.due_at, job.attempt) == (None, 210, 3)
    assert attempt(job, "failed", error="last") == "max_attempts_exceeded"
    assert (job.state, job.error, job.retries, len(job.failures)) == ("failed", "last", 2, 3)


def test_a_refusal_or_a_stopping_run_allows_no_retry():
    assert attempt(new_job(), "refused") == "non_retryable"
    job = new_job()
    job.finishing = True
    assert (attempt(job, "lost"), job.mid_attempt) == (None, True)
    assert (attempt(job, "failed"), job.state) == ("run_stopped", "failed")


def test_a_handler_can_set_the_delay_and_spend_nothing():
    job = new_job(max_retries=0)
    assert attempt(job, "failed", retry_after=7, spends_retry=False) is None
    assert (job.state, job.due_at, job.retries, job.attempt) == ("retrying", 107, 0, 2)


def test_only_ten_losses_in_a_row_end_a_job_and_handing_back_is_free():
    job = new_job(max_retries=1)
    endings = ["lost"] * 9 + ["failed"] + ["released"] * 20 + ["lost"] * 9
    assert {attempt(job, ending) for ending in endings} == {None}
    assert (job.state, job.retries, job.attempt) == ("pending", 1, 2)
    assert attempt(job, "lost") == "too_many_lost_deliveries"


def test_a_job_that_has_ended_cannot_move():
    job = new_job()
    assert job.cancel("no longer wanted", 1) is None
    with pytest.raises(IllegalTransition, match="from cancelled to running"):
        job.claim("w", 30, False, 2)
    assert (job.state, job.deliveries) == ("cancelled", 0)
