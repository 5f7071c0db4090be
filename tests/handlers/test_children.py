"""Handlers that fork, start commands, spawn tasks or change their process."""

import asyncio
import os
import signal
import sys

import anyio
import pytest
from callboard import blocking

from tests.actors.worker.process_tasks import ended
from tests.actors.worker_rig import working
from tests.api.cli.command import read_until, started
from tests.handlers import chores

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.mark.parametrize("executor", ["async", "thread", "process"])
async def test_children_are_ordinary_processes_whose_signals_are_their_own(executor):
    loop, heard = asyncio.get_running_loop(), []
    loop.add_signal_handler(signal.SIGTERM, heard.append, "SIGTERM")
    try:
        async with working(*chores.app.tasks.values()) as rig:
            assert await rig.result(f"use_children:{executor}") == [0, 3, -15, -15]
            assert await rig.result(f"fork_by_hand:{executor}") == [0, 4, 1]
    finally:
        loop.remove_signal_handler(signal.SIGTERM)
    assert heard == []


async def test_a_timeout_kills_descendants_in_other_groups_and_sessions():
    async with working(chores.start_strays) as rig:
        job = rig.start()
        pids = await rig.first_progress(job)
        rig.clock.advance(10)
        assert (await rig.outcome(job)).ending == "timed_out"
        assert await ended(*pids)


async def test_each_attempt_finds_its_process_as_the_worker_began(monkeypatch, tmp_path):
    folder = os.getcwd()
    async with working(chores.meddle) as rig:
        monkeypatch.chdir(tmp_path)
        first, second = await rig.result(), await rig.result()
    assert first == second
    assert first[:3] == [folder, 0, False]


async def in_task_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work())


async def in_anyio_group(work):
    async with anyio.create_task_group() as group:
        group.start_soon(work)


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("spawn", [lambda work: asyncio.gather(work()), in_task_group, in_anyio_group])
async def test_an_exit_in_a_spawned_task_fails_only_its_attempt(spawn, error):
    async def leave():
        raise error(0)

    async def handler():
        await spawn(leave)

    async with working(handler) as rig:
        outcomes = [await rig.attempt(), await rig.attempt()]
    assert {(each.ending, each.error) for each in outcomes} == {("failed", f"{error.__name__}: 0")}
    assert "in leave" in outcomes[0].traceback


async def test_a_def_handler_may_run_a_loop_of_its_own_and_exit_from_it():
    async def leave():
        sys.exit(3)

    def handler():
        asyncio.run(in_task_group(leave))

    async with working(handler) as rig:
        assert (await rig.attempt()).error == "SystemExit: 3"


def test_an_exit_in_a_callback_does_not_end_a_blocking_engine():
    with blocking.Engine(":memory:", chores.app) as engine:
        assert engine.enqueue("exit_in_callback").wait(30).result == "went on"


def test_a_served_app_survives_what_its_handlers_do_and_still_stops(tmp_path):
    arguments = ("serve", "--mode", "worker", "--db", "s.db", "--app", chores.__file__)
    with started(*arguments, cwd=tmp_path) as server:
        read_until(server.stdout, "Running tasks")
        with blocking.Engine(tmp_path / "s.db", passive=True) as engine:
            assert engine.enqueue("use_children:thread").wait(30).result == [0, 3, -15, -15]
            assert engine.enqueue("exit_in_callback").wait(30).result == "went on"
            engine.enqueue("take_signals").wait(30)
        read_until(server.stderr, "SIGTERM, which has been put back")
        server.terminate()
        assert server.wait(30) == 0
