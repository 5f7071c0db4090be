"""Real processes under load, killed and frozen. `pytest -s` shows the times; the bounds here are generous."""

import signal
import time
from collections import Counter

import anyio
import pytest
from callboard import Engine

from tests.api.cluster.node import AT_ONCE, STEPS
from tests.api.cluster.rig import PATIENCE, endings, everything, until


async def hold_one_in(nodes, *names):
    async with Engine(nodes.store, passive=True) as engine:
        jobs = {name: (await engine.enqueue("hold", queue=name)).id for name in names}
    for name in names:
        await nodes.first("holding", node=name)
    return jobs


async def resumed(nodes, since, what):
    """Gives the seconds until there was a new leader, and until a run had been taken and one finished."""
    led = await nodes.first("role", since=since, value="leader")
    taken = await nodes.first("acknowledged", since=led.at)
    finished = await nodes.first("finished", since=taken.at)
    print(f"{what}: a new leader after {led.at - since:.2f} s, work after {finished.at - since:.2f} s")
    return led.at - since, finished.at - since


async def check_every_run(nodes, engine):
    stored = [await engine.run(run.id).wait(PATIENCE) for run in await everything(engine.list_runs)]
    assert {note.value for note in nodes.notes("acknowledged")} <= {run.id for run in stored}
    assert {run.state for run in stored} == {"completed"}
    assert len({run.context["order"] for run in stored}) == len(stored), "a submit took effect twice"
    for run in stored:
        for step, after in STEPS.items():
            assert run.context[step]["saw"] == [run.context[earlier]["stamp"] for earlier in after]
        history = await engine.run(run.id).history()
        outcomes = Counter(
            each.step for each in history if (each.subject, each.state) == ("step", "completed")
        )
        assert outcomes == dict.fromkeys([*STEPS, "scarce"], 1)

    attempts = [each for job in await everything(engine.list_jobs, task="scarce") for each in job.attempts]
    moves = sorted([(each.started_at, 1) for each in attempts] + [(each.ended_at, -1) for each in attempts])
    running = most = 0
    for _, move in moves:
        most = max(most, running := running + move)
    assert most == AT_ONCE


async def test_four_processes_on_one_file_are_killed_in_turn_and_every_acknowledged_run_completes(nodes):
    alive = {"a", "b", "c", "d"}
    await nodes.start(*alive, callers=3)
    held = await hold_one_in(nodes, *alive)
    killed = []
    for newcomer in ("e", "f", "g", "h"):
        for name in alive:
            await nodes.first("finished", node=name, since=time.monotonic())
        alive.remove(victim := nodes.leader)
        killed.append(victim)
        takeover, _ = await resumed(nodes, nodes.signal(victim, signal.SIGKILL), "SQLite, killed")
        assert takeover < 5
        await nodes.start(newcomer, callers=3)
        alive.add(newcomer)
    nodes.release()
    await nodes.stop(*alive)

    async with Engine(nodes.store) as engine:
        await nodes.start("last")
        await check_every_run(nodes, engine)
        for name, id in held.items():
            assert endings(await engine.job(id).get()) == ["lost" if name in killed else "completed"]
    assert len(nodes.notes("holding")) == len(held)


async def test_three_nodes_on_postgres_outlast_a_kill_a_freeze_and_a_restart(nodes, postgres, postgres_url):
    nodes.store, load = postgres_url, {"callers": 3, "ticks": True}
    await nodes.start("a", "b", "c", **load)
    alive = {"a", "b", "c", "d"} - {nodes.leader}
    held = await hold_one_in(nodes, *alive - {"d"})

    _, resumed_after = await resumed(nodes, nodes.signal(nodes.leader, signal.SIGKILL), "PostgreSQL, killed")
    assert resumed_after < 20
    await nodes.start("d", **load)
    held |= await hold_one_in(nodes, "d")

    frozen = nodes.leader
    frozen_at = nodes.signal(frozen, signal.SIGSTOP)
    await nodes.first("role", since=frozen_at, value="leader")
    woken_at = nodes.signal(frozen, signal.SIGCONT)
    _, resumed_after = await resumed(nodes, frozen_at, "PostgreSQL, frozen and woken")
    assert resumed_after < 20
    await nodes.first("role", node=frozen, since=woken_at, value="follower")

    await anyio.to_thread.run_sync(postgres.restart, "immediate")
    back_at = time.monotonic()
    for name in alive:
        taken = await nodes.first("acknowledged", node=name, since=back_at)
        await nodes.first("finished", node=name, since=taken.at)
    print(f"PostgreSQL, restarted: work on every node {time.monotonic() - back_at:.2f} s after it was back")

    nodes.release()
    async with Engine(nodes.store) as engine:
        for id in held.values():
            assert endings(await engine.job(id).wait(PATIENCE)) == ["completed"]
        await nodes.stop(*alive)
        await nodes.start("last", ticks=True)
        await until(lambda: engine.role == "leader")
        await check_every_run(nodes, engine)
        instants = [job.idempotency_key for job in await everything(engine.list_jobs, task="tick")]
    assert len(set(instants)) == len(instants) > 3
    assert len(nodes.notes("holding")) == len(held)


async def test_a_frozen_leader_is_replaced_and_keeps_its_jobs(nodes, postgres_url):
    nodes.store = f"{postgres_url}?lease=1"
    await nodes.start("a", queues=None, peers={"lease": 0.5})
    id = (await hold_one_in(nodes, "a"))["a"]
    async with Engine(nodes.store) as successor:
        nodes.signal("a", signal.SIGSTOP)
        await until(lambda: successor.role == "leader")
        with pytest.raises(TimeoutError):
            await successor.job(id).wait(1.5)
        assert endings(await successor.job(id).get()) == [None]
        nodes.signal("a", signal.SIGCONT)
        nodes.release()
        assert endings(await successor.job(id).wait(PATIENCE)) == ["completed"]
    assert len(nodes.notes("holding")) == 1


async def test_a_dead_followers_job_does_not_wait_for_its_lease(nodes, store):
    nodes.store = str(store)
    async with Engine(store) as leader:
        await nodes.start("a", peers={"lease": 3600})
        job = leader.job((await hold_one_in(nodes, "a"))["a"])
        nodes.signal("a", signal.SIGKILL)
        view = await leader.service.wait_job(job.id, PATIENCE, while_state="running")
        assert (view.state, endings(view)) == ("pending", ["lost"])


async def test_after_a_total_restart_no_job_waits_for_its_lease(nodes):
    await nodes.start("a", "b", peers={"lease": 3600})
    held = await hold_one_in(nodes, "a", "b")
    for name in held:
        nodes.signal(name, signal.SIGSTOP)
    for name in held:
        nodes.signal(name, signal.SIGKILL)
        nodes.processes[name].wait()
    async with Engine(nodes.store) as engine:
        assert [endings(await engine.job(id).get()) for id in held.values()] == [["lost"], ["lost"]]
