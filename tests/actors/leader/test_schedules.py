import asyncio
from datetime import UTC, datetime

import pytest
from callboard import App, Conflict, InvalidInput, Limits, NotFound, Workflow
from callboard.actors.contract.requests import JobFilter, NewJob, NewSchedule, Paging
from callboard.actors.leader.leader import lead
from callboard.actors.leader.options import LeaderOptions
from callboard.cluster.membership import Membership

from tests.actors.leader.calendar_rig import DAY, HOUR, MINUTE, START, calendar_rig

pytestmark = pytest.mark.anyio


@pytest.fixture
async def rig():
    async with calendar_rig() as rig:
        yield rig


async def jobs(rig):
    return (await rig.engine.list_jobs(oldest_first=True, limit=100)).items


async def fired(rig):
    """The planned instants of the jobs, in seconds from the start."""
    return [
        datetime.fromisoformat(job.metadata["cron_due_at"]).timestamp() - START for job in await jobs(rig)
    ]


async def names(rig):
    return sorted(each.name for each in (await rig.engine.list_schedules()).items if not each.dormant)


def app_with(*schedules, task="report", name=None, **options):
    app = App(name)
    app.task(name=task, queue="reports")(_nothing)
    for schedule, cron in schedules:
        app.schedule(schedule, cron, task, **options)
    return app


async def _nothing(**_): ...


async def test_a_job_is_started_with_its_options_and_the_schedules_marks(rig):
    engine = await rig.start()
    made = await engine.create_schedule(
        "nightly", "0 2 * * *", "report", timezone="Europe/Paris", payload={"n": 1}, args=[2], priority=5,
        metadata={"team": "a"},
    )  # fmt: skip
    assert made.next_run_at == datetime(2027, 1, 1, 1, tzinfo=UTC)
    assert (made.task, made.payload, made.options) == ("report", {"n": 1}, {"priority": 5})
    engine = await rig.start()
    await rig.advance(HOUR)
    (job,) = await jobs(rig)
    assert (job.payload, job.args, job.options.priority) == ({"n": 1}, [2], 5)
    assert job.idempotency_key == f"cron:{made.id}:{int(START + HOUR)}"
    marks = {"cron_id": made.id, "cron_name": "nightly", "cron_due_at": "2027-01-01T01:00:00Z"}
    assert job.metadata == {"team": "a", **marks}
    now = await engine.get_schedule("nightly")
    assert (now.last_started_id, now.last_fired_at, now.next_run_at.day) == (job.id, job.created_at, 2)


async def test_a_workflow_is_started_by_a_leader_that_never_had_its_code(rig):
    engine = await rig.start()
    workflow = Workflow("w").step("only", "report")
    await engine.create_schedule("s", "@hourly", workflow, context={"n": 1}, queue="slow", metadata={"a": 1})
    await rig.crash()
    engine = await rig.start(retention=1)
    await rig.advance(HOUR)
    run = await engine.run((await engine.get_schedule("s")).last_started_id).get()
    assert (run.context, run.metadata["a"], run.metadata["cron_name"]) == ({"n": 1}, 1, "s")
    assert [job.queue for job in await jobs(rig)] == ["slow"]


@pytest.mark.parametrize("stored_commits", range(4))
async def test_each_instant_fires_once_whichever_commit_a_crash_takes(rig, stored_commits):
    engine = await rig.start()
    await engine.create_schedule("s", "* * * * *", "report")
    await rig.advance(MINUTE - 1)
    rig.store.commits_left = stored_commits
    await rig.advance(MINUTE + 1)
    lost_both = stored_commits == 0
    await rig.crash()
    await rig.start()
    await rig.advance(MINUTE)
    assert await fired(rig) == ([60, 180] if lost_both else [60, 120, 180])


async def test_a_clock_that_steps_back_repeats_nothing(rig):
    engine = await rig.start()
    await engine.create_schedule("s", "* * * * *", "report")
    await rig.advance(3 * MINUTE)
    rig.clock.step = -150
    await engine.pause_schedule("s")
    await engine.resume_schedule("s")
    await engine.create_schedule("s", "*/2 * * * *", "report", replace=True)
    await rig.start()
    await rig.advance(150 + MINUTE)
    assert await fired(rig) == [60, 120, 180, 240]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("had_fired", [False, True])
async def test_schedules_follow_a_clock_that_was_a_year_fast(rig, caplog, restart, had_fired):
    rig.clock.step = 365 * DAY
    engine = await rig.start()
    await engine.create_schedule("s", "* * * * *", "report")
    await engine.create_schedule("paused", "@daily", "report")
    await engine.pause_schedule("paused")
    await rig.advance(MINUTE if had_fired else 0)
    rig.clock.step = -MINUTE if had_fired else 0
    engine = await rig.start() if restart else engine
    await rig.advance(3 * MINUTE)
    assert [time for time in await fired(rig) if time < DAY] == ([60, 120, 180] if restart else [120, 180])
    assert "The clock has stepped back: schedule 's'" in caplog.text
    await engine.resume_schedule("paused")
    assert (await engine.get_schedule("paused")).next_run_at.timestamp() == START + DAY


async def test_a_schedule_that_is_far_off_is_not_taken_for_a_wrong_clock(rig, caplog):
    await (await rig.start()).create_schedule("s", "@yearly", "report")
    await rig.start()
    assert "clock" not in caplog.text


async def test_a_stored_schedule_in_quartzs_form_goes_on_as_it_was_read(rig, monkeypatch):
    engine = await rig.start()
    with monkeypatch.context() as as_it_was:
        as_it_was.setattr("callboard.actors.leader.schedule.refuse_ambiguous", lambda _: None)
        await engine.create_schedule("s", "0 0 0 ? * 6", "report")
    engine = await rig.start()
    await rig.advance(DAY)
    assert await fired(rig) == [DAY]
    with pytest.raises(InvalidInput, match="ambiguous"):
        await engine.create_schedule("t", "0 0 0 ? * 6", "report")


async def test_downtime_is_made_up_once_and_a_pause_is_not(rig):
    engine = await rig.start()
    await engine.create_schedule("s", "* * * * *", "report")
    engine = await rig.start(downtime=DAY + 1)
    assert await fired(rig) == [60]
    await engine.pause_schedule("s")
    await engine.pause_schedule("s")
    engine = await rig.start(downtime=DAY)
    await rig.advance(DAY)
    assert not (await engine.get_schedule("s")).enabled
    await engine.resume_schedule("s")
    await rig.advance(MINUTE)
    assert await fired(rig) == [60, 3 * DAY + 60]


async def test_a_busy_leader_misses_nothing_and_one_that_slept_makes_up_once(rig):
    engine = await rig.start()
    await engine.create_schedule("s", "* * * * * *", "report")
    rig.clock.step = 3
    await rig.advance(1)
    assert await fired(rig) == [1, 2, 3, 4]
    rig.clock.step += HOUR
    await rig.advance(2)
    assert await fired(rig) == [1, 2, 3, 4, 5, HOUR + 6]


async def test_firings_do_not_pile_up_behind_a_store_that_is_down(rig):
    engine = await rig.start()
    await engine.create_schedule("s", "* * * * *", "report")
    rig.store.down = True
    await rig.advance(10 * MINUTE + 5)
    rig.store.down = False
    await rig.advance(MINUTE)
    assert await fired(rig) == [60, 660]


@pytest.mark.parametrize("target", ["report", Workflow("w").gate("wait")], ids=["job", "run"])
@pytest.mark.parametrize(("overlap", "expected"), [("allow", 4), ("skip", 2)])
async def test_overlap_holds_across_a_restart(rig, target, overlap, expected):
    engine = await rig.start()
    await engine.create_schedule("s", "* * * * *", target, overlap=overlap)
    await rig.advance(2 * MINUTE)
    await rig.crash()
    engine = await rig.start(downtime=MINUTE)
    handle = engine.job if target == "report" else engine.run
    await handle((await engine.get_schedule("s")).last_started_id).cancel()
    await rig.advance(MINUTE)
    stats = await engine.stats()
    assert sum(stats.jobs.values()) + sum(stats.runs.values()) == expected


async def test_one_that_runs_out_disables_itself_and_does_not_stop_its_app_from_opening(rig):
    app = app_with(("once", "0 0 0 2 1 * 2027"))
    await rig.start(app)
    await rig.advance(3 * DAY)
    engine = await rig.start(app)
    assert await fired(rig) == [DAY]
    assert not (await engine.get_schedule("once")).enabled
    with pytest.raises(InvalidInput, match="no time in the future"):
        await engine.resume_schedule("once")
    await engine.delete_schedule("once")
    await rig.start(app)
    assert await names(rig) == []


async def test_names_and_ids_belong_to_a_tenant(rig):
    engine = await rig.start()
    ours = await engine.create_schedule("s", "@hourly", "report")
    with pytest.raises(Conflict, match="already a schedule named 's'"):
        await engine.create_schedule("s", "@daily", "report")
    other = engine.host.service("other")
    for key in (ours.id, "s"):
        with pytest.raises(NotFound):
            await other.delete_schedule(key)
    theirs = await other.create_schedule(NewSchedule("s", "@hourly", job=NewJob("report")))
    assert [each.id for each in (await other.list_schedules(Paging())).items] == [theirs]
    await rig.advance(HOUR)
    assert len((await other.list_jobs(JobFilter())).items) == len(await jobs(rig)) == 1


async def test_a_deleted_schedule_fires_no_more_and_leaves_its_jobs(rig):
    engine = await rig.start()
    made = await engine.create_schedule("s", "@hourly", "report")
    await rig.advance(HOUR)
    await engine.host.service(call_id="c").delete_schedule(made.id)
    await rig.advance(MINUTE)
    await rig.crash()
    engine = await rig.start()
    await engine.host.service(call_id="c", repeated=True).delete_schedule(made.id)
    with pytest.raises(NotFound, match="schedule not found"):
        await engine.delete_schedule(made.id)
    await rig.advance(DAY)
    assert await fired(rig) == [HOUR]
    assert "schedules" not in await rig.counts()


async def test_a_passive_leader_fires_and_deletes_nothing(rig):
    engine = await rig.start()
    await engine.create_schedule("s", "@hourly", "report")
    await (await engine.enqueue("report")).cancel()
    await rig.stop()
    before = await rig.counts()
    rig.clock.move_to(START + DAY)
    options = LeaderOptions(clock=rig.clock, passive=True, retention=1)
    async with lead(rig.store, await rig.store.try_lead(), options) as leader:
        rig.hub = leader.hub
        leader.start_schedules()
        await rig.advance(DAY)
        await leader.flush()
    assert await rig.counts() == before


async def test_lowered_limits_stop_a_schedule_and_not_the_engine(rig, caplog):
    workflow = Workflow("w").gate("a").gate("b")
    await (await rig.start()).create_schedule("s", "@hourly", workflow)
    engine = await rig.start(limits=Limits(steps=1), downtime=HOUR)
    assert (await engine.stats()).runs == {}
    assert "cannot fire: the workflow has too many steps" in caplog.text
    with pytest.raises(InvalidInput, match="too many steps"):
        await engine.create_schedule("t", "@hourly", workflow)


# Schedules that an app declares


async def test_declaring_again_writes_nothing_and_keeps_the_make_up_firing_and_a_pause(rig):
    app = app_with(("a", "@hourly"), ("b", "@hourly"), priority=1, payload={"n": 1})
    app.schedule("c", "@yearly", Workflow("w").step("s", "report"), context={"n": 1})
    await (await rig.start(app)).pause_schedule("b")
    engine = await rig.start(app, downtime=5 * HOUR + 1)
    await rig.advance(MINUTE)
    before, commits = await engine.list_schedules(), len(rig.store.commits)
    again = Membership(app, rig.hub.workers.local.id, lambda: engine.host, "default")
    await asyncio.gather(*(again.join() for _ in range(4)))
    engine = await rig.start(app)
    assert len(rig.store.commits) == commits
    assert await engine.list_schedules() == before
    assert [(job.metadata["cron_name"], job.state) for job in await jobs(rig)] == [("a", "completed")]


async def test_a_changed_declaration_takes_effect_before_the_make_up_firing(rig):
    await rig.start(app_with(("s", "@hourly"), payload={"n": 1}))
    await rig.start(app_with(("s", "@hourly"), payload={"n": 2}), downtime=HOUR + 1)
    await rig.start(app_with(("s", "30 * * * *"), payload={"n": 3}), downtime=2 * HOUR)
    await rig.start(app_with(("s", "@daily"), payload={"n": 4}), downtime=2 * HOUR)
    await rig.advance(DAY)
    assert await fired(rig) == [HOUR, 2.5 * HOUR, DAY]
    assert [job.payload["n"] for job in await jobs(rig)] == [2, 3, 4]


async def test_another_apps_schedule_is_not_replaced_but_a_renamed_app_keeps_its_own(rig, caplog):
    for _ in range(2):
        await rig.start(app_with(("nightly", "@daily"), name="billing"))
    assert "another app's" not in caplog.text
    with pytest.raises(Conflict, match="another app declares the schedule 'nightly', for task 'report'"):
        await rig.start(app_with(("nightly", "@daily"), task="other", name="mail"))
    engine = await rig.start(app_with(("nightly", "@daily"), name="invoicing"))
    assert (await engine.get_schedule("nightly")).task == "report"
    assert "'nightly' was another app's" in caplog.text


async def test_a_removed_declaration_goes_dormant_and_other_apps_and_callers_keep_theirs(rig):
    await rig.start(app_with(("old", "@hourly"), ("kept", "@daily")))
    await rig.start(app_with(("unnamed app's", "@daily"), task="other"))
    engine = await rig.start(app_with(("named app's", "@daily"), name="billing"))
    await engine.create_schedule("a caller's", "@daily", "report")
    await rig.start(app_with(("kept", "@daily")), downtime=2 * HOUR)
    assert await names(rig) == ["a caller's", "kept", "named app's", "unnamed app's"]
    assert await fired(rig) == []
    await rig.start(App("billing"))
    assert await names(rig) == ["a caller's", "kept", "unnamed app's"]


@pytest.mark.parametrize(
    ("cron", "target", "options", "cause"),
    [
        ("61 * * * *", "t", {}, "minute field"),
        ("0 0 12 ? * 2-6", "t", {}, "ambiguous.*Quartz.*MON-FRI"),
        ("0 12 ? * MON,6#3", "t", {}, "ambiguous"),
        ("0 0 12 ? * 6L 2030", "t", {}, "ambiguous"),
        ("0 4 * * * Europe/Paris", "t", {}, "timezone='Europe/Paris'"),
        ("@daily UTC", "t", {}, "timezone='UTC'"),
        ("CRON_TZ=Asia/Tokyo 0 4 * * *", "t", {}, "timezone='Asia/Tokyo'"),
        ("@daily", "t", {"timezone": "Mars"}, "time zone 'Mars'"),
        ("@daily", "t", {"overlap": "skp"}, "did you mean 'skip'"),
        ("@daily", "t", {"context": {}}, "no option 'context'; did you mean 'payload'"),
        ("@daily", "t", {"delay": 1}, "no option 'delay'"),
        ("@daily", "t", {"payload": {"a": object()}}, "the payload"),
        ("@daily", Workflow("w").gate("g"), {"payload": {}}, "did you mean 'context'"),
        ("@daily", Workflow("w").gate("g", after="nothing"), {}, "nothing"),
        ("@daily", print, {}, "is not a task"),
        ("@daily", "t", {}, "already has a schedule named 's'"),
    ],
)
def test_a_declaration_is_checked_at_once(cron, target, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        app_with(("s", "@daily")).schedule("s", cron, target, **options)


@pytest.mark.parametrize("cron", ["0 0 12 ? * FRI#3", "0 0 12 15 * ?", "0 0 12 ? * */2", "0 12 * * 2-6"])
def test_what_means_the_same_in_every_dialect_or_is_plain_cron_is_accepted(cron):
    assert app_with(("s", cron)).schedules["s"].cron == cron
