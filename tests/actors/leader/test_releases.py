"""Releases that come and go, on a virtual clock. The processes other than the leader are only their calls."""

import random
import runpy
from datetime import datetime
from itertools import permutations

import pytest
from callboard import App, Conflict, NotFound
from callboard.actors.leader.releases import GONE_AFTER, RELEASES_KEPT
from callboard.cluster.membership import Membership

from tests.actors.leader.calendar_rig import DAY, HOUR, MINUTE, START, calendar_rig


@pytest.fixture
async def rig():
    async with calendar_rig() as rig:
        yield rig


async def _nothing(**_): ...


def release(number, *schedules, name="shop", cron="* * * * *", **options):
    """Its number shows in its task's priority and its schedules' payloads."""
    app = App(name)
    app.task(name=f"{name}.task", priority=number, **options)(_nothing)
    for schedule in schedules:
        app.schedule(schedule, cron, f"{name}.task", payload={"release": number})
    return app


async def join(rig, id, app, tenant="default"):
    await Membership(app, id, lambda: rig.engine.host, tenant).join()


async def schedules(rig):
    return {each.name: each for each in (await rig.engine.list_schedules()).items}


async def awake(rig):
    return {
        name: each.payload["release"] for name, each in (await schedules(rig)).items() if not each.dormant
    }


async def priority(rig, name="shop"):
    (task,) = [task for task in await rig.engine.list_tasks() if task.name == f"{name}.task"]
    return dict(task.options)["priority"]


async def fired(rig, name):
    jobs = (await rig.engine.list_jobs(oldest_first=True, limit=100)).items
    times = [job.metadata["cron_due_at"] for job in jobs if job.metadata["cron_name"] == name]
    return [datetime.fromisoformat(time).timestamp() - START for time in times]


@pytest.mark.parametrize("seed", range(12))
async def test_the_newest_live_release_holds_whatever_comes_and_goes(rig, seed):
    dice = random.Random(seed)
    declares = {
        (name, number): [
            f"{name}.always",
            *dice.sample([f"{name}.{each}" for each in "abc"], dice.randint(0, 3)),
        ]
        for name in ("shop", "mail")
        for number in range(4)
    }
    apps = {key: release(key[1], *names, name=key[0]) for key, names in declares.items()}
    seen, live, silent_for, standing, ids, paused = [], {}, {}, {}, {}, set()

    def note(id, key):
        live[id] = key
        seen.extend({key} - set(seen))

    await rig.start()
    for step in range(60):
        move, key = (
            dice.choice(["join"] * 3 + ["leave", "die", "lead", "pause", "wait", "wait"]),
            dice.choice([*apps]),
        )
        others = sorted(live.keys() - {"leader"} - silent_for.keys())
        if move == "join":
            await join(rig, f"p{step}", apps[key])
            note(f"p{step}", key)
        elif move == "leave" and others:
            await rig.engine.host.work.leave(id := dice.choice(others))
            del live[id]
        elif move == "die" and others:
            silent_for[dice.choice(others)] = 0
        elif move == "lead":
            await dice.choice([rig.crash, rig.stop])()
            live.pop("leader", None)
            await rig.start(apps[key])
            note("leader", key)
            silent_for = dict.fromkeys(silent_for, 0)
        elif move == "pause" and (names := sorted(name for name in ids if "always" not in name)):
            await rig.engine.pause_schedule(name := dice.choice(names))
            paused.add(name)
        elif move == "wait":
            await rig.advance(GONE_AFTER / 2)
            assert all([await rig.engine.host.work.renew(id) for id in others])
            for id in list(silent_for):
                silent_for[id] += GONE_AFTER / 2
                if silent_for[id] == GONE_AFTER:
                    del silent_for[id], live[id]

        standing.update((key[0], key) for key in seen if key in live.values())
        found = await schedules(rig)
        for name, key in standing.items():
            ours = {each: number for each, number in (await awake(rig)).items() if each.startswith(name)}
            assert (ours, await priority(rig, name)) == (dict.fromkeys(declares[key], key[1]), key[1])
        ids = {name: each.id for name, each in found.items()} | ids
        assert {name: each.id for name, each in found.items()} == ids
        assert {name for name, each in found.items() if each.paused} == paused

    for name in standing:
        since = found[f"{name}.always"].created_at.timestamp() - START
        minutes = range(MINUTE, int(rig.clock.now() - START) + 1, MINUTE)
        assert await fired(rig, f"{name}.always") == [minute for minute in minutes if minute > since]


MOVES = ["new starts", "new stops", "old stops", "old restarts", "the leader crashes"]
ORDERS = [each for each in permutations(MOVES) if each.index("new starts") < each.index("new stops")]


@pytest.mark.parametrize("order", ORDERS, ids=", ".join)
async def test_a_deploy_and_its_rollback_lose_nothing_in_any_order(rig, order):
    declares = {1: ["tick", "paused", "only old"], 2: ["tick", "paused", "only new"]}
    await rig.start()
    live, newest = {"old": 1}, 1
    await join(rig, "old", release(1, *declares[1]))
    await rig.engine.pause_schedule("paused")
    ids = {}
    for move in order:
        if move == "the leader crashes":
            await rig.crash()
            await rig.start()
        elif move.endswith("stops"):
            await rig.engine.host.work.leave(id := move.split()[0])
            del live[id]
        else:
            id, number = ("new", 2) if move == "new starts" else ("old again", 1)
            await join(rig, id, release(number, *declares[number]))
            live[id] = number
        for _ in range(round(2 * MINUTE / GONE_AFTER)):
            await rig.advance(GONE_AFTER / 2)
            assert all([await rig.engine.host.work.renew(id) for id in live])

        newest = max(live.values(), default=newest)
        assert (await awake(rig), await priority(rig)) == (dict.fromkeys(declares[newest], newest), newest)
        found = await schedules(rig)
        ids = {name: each.id for name, each in found.items()} | ids
        assert {name: each.id for name, each in found.items()} == ids
        assert [name for name, each in found.items() if each.paused] == ["paused"]

    assert await fired(rig, "tick") == [MINUTE * number for number in range(1, len(order) + 1)]
    assert await fired(rig, "paused") == []


async def test_a_dormant_schedule_fires_nothing_and_makes_up_once_when_it_wakes(rig):
    engine = await rig.start(release(1, "old"))
    await rig.advance(MINUTE)
    await rig.start(release(2), downtime=1)
    await rig.advance(HOUR)
    dormant = await rig.engine.get_schedule("old")
    assert (dormant.dormant, dormant.enabled, dormant.paused, await fired(rig, "old")) == (
        True,
        False,
        False,
        [60],
    )
    await rig.engine.resume_schedule("old")
    engine = await rig.start(release(1, "old"))
    assert (await fired(rig, "old"), (await engine.get_schedule("old")).id) == ([60, 120], dormant.id)


async def test_only_a_later_release_deletes_a_schedule_that_has_long_been_dormant(rig):
    await rig.start(release(1, "old"))
    await rig.start(release(2))
    await rig.start(release(3), downtime=6 * DAY)
    await rig.start(release(3), downtime=365 * DAY)
    await rig.start(release(1, name="mail"))
    assert list(await schedules(rig)) == ["old"]
    await rig.start(release(4))
    assert "schedules" not in await rig.counts()


async def test_a_declared_schedule_can_be_deleted_only_once_it_would_not_come_back(rig):
    engine = await rig.start(release(1, "kept", "dropped", "taken"))
    with pytest.raises(Conflict, match="a running app declares the schedule 'kept'") as refused:
        await engine.delete_schedule("kept")
    assert refused.value.reason == "declared"
    engine = await rig.start(release(2, "kept"))
    await engine.delete_schedule("dropped")
    await engine.create_schedule("taken", "@daily", "other", payload={"release": None})
    await rig.start(release(3, "kept"))
    assert await awake(rig) == {"kept": 3, "taken": None}
    engine = await rig.start()
    await engine.delete_schedule("kept")
    with pytest.raises(NotFound):
        await engine.get_schedule("kept")


async def test_a_callers_replacement_lasts_until_the_declaration_changes(rig):
    engine = await rig.start(release(1, "s"))
    await engine.create_schedule("s", "@daily", "shop.task", payload={"release": 0}, replace=True)
    await rig.start(release(1, "s"))
    assert await awake(rig) == {"s": 0}
    await rig.start(release(2, "s"))
    assert await awake(rig) == {"s": 2}


async def test_a_callers_replacement_outlasts_a_restart_beside_an_older_release(rig):
    engine = await rig.start(release(1, "s"))
    await join(rig, "new", release(2, "s"))
    await engine.create_schedule("s", "@daily", "shop.task", payload={"release": 0}, replace=True)
    await engine.host.work.leave("new")
    assert await awake(rig) == {"s": 1}
    await rig.start(release(1, "s"))
    await join(rig, "restarted", release(2, "s"))
    assert await awake(rig) == {"s": 0}


@pytest.mark.parametrize(("then", "left"), [(1, {"s": 0}), (3, {})], ids=["rollback", "later release"])
async def test_only_a_rollback_gives_a_schedule_back_to_the_caller_who_made_it(rig, then, left):
    engine = await rig.start(release(1))
    await engine.create_schedule("s", "@daily", "shop.task", payload={"release": 0})
    await rig.start(release(2, "s"))
    assert await awake(rig) == {"s": 2}
    await rig.start(release(then))
    assert await awake(rig) == left


async def test_an_app_that_is_refused_for_a_schedules_name_changes_no_task(rig):
    await rig.start(release(1, "s"))
    other = release(2, "s", name="mail")
    other.task(name="shop.task", priority=2)(_nothing)
    with pytest.raises(Conflict, match="another app declares the schedule 's'"):
        await rig.start(other)
    await rig.start()
    assert await priority(rig) == 1


async def test_a_process_that_does_not_import_the_schedules_file_leaves_them_awake(rig, tmp_path):
    def with_file(app, *names):
        path = tmp_path / "timetable.py"
        path.write_text(
            f"for name in {names}: app.schedule(name, '@daily', 'shop.task', payload={{'release': 1}})"
        )
        runpy.run_path(str(path), {"app": app})
        return app

    await rig.start(with_file(release(1), "a", "b"))
    await join(rig, "web", release(1))
    assert await awake(rig) == {"a": 1, "b": 1}
    await join(rig, "next", with_file(release(2), "a"))
    assert await awake(rig) == {"a": 1}


async def test_an_unnamed_app_with_no_tasks_knows_its_own_schedules(rig):
    for names in ("ab", "a"):
        app = App()
        for name in names:
            app.schedule(name, "@daily", "task", payload={"release": 1})
        await rig.start(app)
    assert await awake(rig) == {"a": 1}


async def test_a_release_that_is_open_for_one_tenant_leaves_anothers_schedules_alone(rig):
    await rig.start(release(1, "s"))
    await join(rig, "theirs", release(2), tenant="other")
    assert (await awake(rig), await priority(rig)) == ({"s": 1}, 2)


async def test_an_old_release_is_not_made_new_by_a_version_that_differs_in_each_process(rig):
    await rig.start(release(1, "s", version="host 0"))
    await join(rig, "new", release(2, "s"))
    for host in range(1, 2 * RELEASES_KEPT):
        await join(rig, "old", release(1, "s", version=f"host {host}"))
        assert await awake(rig) == {"s": 2}
    await rig.engine.host.work.leave("new")
    assert (await rig.engine.list_tasks())[0].version == f"host {host}"


async def test_the_store_remembers_only_so_many_releases(rig):
    await rig.start()
    counts = []
    for number in range(RELEASES_KEPT + 3):
        await join(rig, "p", release(number))
        await rig.engine.list_runs()
        counts.append((await rig.counts())["settings"])
    assert counts[-4:] == [counts[0] + RELEASES_KEPT - 1] * 4


async def test_a_shared_limit_goes_back_with_a_rollback_and_stays_so(rig):
    def limited(task, most):
        app = App("shop")
        app.task(name=task, limits=[app.limit("api", concurrent=most)])(_nothing)
        return app

    await rig.start()
    await join(rig, "old", limited("a", 1))
    await join(rig, "new", limited("b", 5))
    assert rig.hub.world.catalog.limits["api"].concurrent == 5
    await rig.engine.host.work.leave("new")
    await rig.engine.host.work.leave("old")
    await rig.start()
    assert rig.hub.world.catalog.limits["api"].concurrent == 1


async def test_a_new_leader_keeps_a_job_for_an_older_release_that_alone_reads_its_argument(rig):
    old, new = App("shop"), App("shop")
    old.task(name="ship")(lambda order, carrier=None: None)
    new.task(name="ship")(lambda order: None)
    await rig.start()
    await join(rig, "old", old)
    engine = await rig.start(new, concurrency=0)
    job = await engine.enqueue("ship", {"order": 1, "carrier": "express"})
    engine = await rig.start(new)
    assert "reads 'carrier'" in (await engine.job(job.id).get()).waiting_for
