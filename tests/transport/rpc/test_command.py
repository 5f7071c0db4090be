"""`callboard worker` and `callboard serve` as real processes."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from callboard import Client, Workflow

from tests.behaviour.stage import PATIENCE
from tests.serving import API_KEY, CALLBOARD, CREDENTIALS, WORKER_TOKEN, private_environment
from tests.transport.rpc.rig import WORKER, endings, until

APP = str(Path(__file__).with_name("command_tasks.py"))


@pytest.fixture
async def command(tmp_path):
    started = []

    async def command(url, *options, token=WORKER):
        process = await asyncio.create_subprocess_exec(
            *(*CALLBOARD, "worker", APP, "--url", url, *options),
            cwd=tmp_path,
            env=private_environment(tmp_path, CALLBOARD_WORKER_TOKEN=token),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        started.append(process)
        return process

    yield command
    for process in started:
        if process.returncode is None:
            process.kill()
        print((await process.communicate())[1].decode(), file=sys.stderr)


@pytest.fixture
def calls(tmp_path):
    """The process of each call of "held", by job."""

    def calls():
        found, path = {}, tmp_path / "calls"
        for line in path.read_text().splitlines() if path.exists() else ():
            found.setdefault(line.split()[0], []).append(int(line.split()[1]))
        return found

    return calls


async def test_killing_the_server_or_a_worker_in_mid_run_loses_nothing(serve, command, calls, tmp_path):
    server = serve(*CREDENTIALS)
    doomed = await command(server.url, "--lease", "2", token=WORKER_TOKEN)
    workflow = (
        Workflow("w")
        .step("first", "count")
        .step("across_restart", "held", after="first", payload={"until": "restarted"})
        .step("across_kill", "held", after="across_restart", payload={"until": "killed"})
        .step("last", "count", after="across_kill")
    )
    async with Client(server.url, API_KEY) as client:
        runs = await asyncio.gather(*(client.submit(workflow, {"before": n}) for n in range(40)))
        waits = asyncio.gather(*(run.wait(3 * PATIENCE) for run in runs))
        await until(lambda: len(calls()) == 40)
        server.kill()
        (tmp_path / "restarted").touch()
        await asyncio.to_thread(server.start)
        await until(lambda: len(calls()) == 80)
        doomed.kill()
        await doomed.wait()
        (tmp_path / "killed").touch()
        await command(server.url, token=WORKER_TOKEN)
        for before, view in enumerate(await waits):
            assert (view.state, view.context["last"]) == ("completed", 2 * before + 2)
            assert calls()[view.steps["across_restart"].job_id] == [doomed.pid]
            job = await client.job(view.steps["across_kill"].job_id).get()
            assert (endings(job), job.retry_count) == (["lost", "completed"], 0)


async def test_a_silent_worker_keeps_its_job_behind_a_proxy_and_a_dead_one_loses_it(rig, command, calls):
    job = await rig.engine.enqueue("held", {"until": "never"})
    worker = await command(rig.relay.url, "--lease", "1")
    await until(calls)
    worker.send_signal(signal.SIGSTOP)
    await rig.stop()
    await rig.start()
    with pytest.raises(TimeoutError):
        await rig.engine.job(job.id).wait(1.5)
    assert endings(await rig.engine.job(job.id).get()) == [None]
    rig.hub.leases.extend(rig.hub.jobs[job.id], 3600)
    worker.kill()
    assert endings(await rig.engine.service.wait_job(job.id, PATIENCE, while_state="running")) == ["lost"]


async def test_sigterm_drains_and_a_second_signal_hands_back_the_rest(rig, command, calls, tmp_path):
    short, long = await rig.engine.enqueue_many("held", [{"until": "soon"}, {"until": "never"}])
    worker = await command(rig.server.url, "--drain-timeout", "1h")
    await until(lambda: len(calls()) == 2)
    worker.terminate()
    assert b"Waiting for running tasks" in await worker.stderr.readline()
    (tmp_path / "soon").touch()
    assert (await short.wait(PATIENCE)).state == "completed"
    worker.terminate()
    assert await worker.wait() == 128 + signal.SIGTERM
    assert ((await long.get()).retry_count, endings(await long.get())) == (0, ["released"])


async def test_a_wrong_token_ends_the_command_with_one_line(rig, command):
    worker = await command(rig.server.url, "--processes", "2", token="wrong")
    (line,) = (await worker.communicate())[1].splitlines()
    assert (worker.returncode, b"does not know this token" in line) == (5, True)


async def test_a_child_that_dies_is_replaced_and_its_job_redelivered_at_once(rig, command, calls):
    job = await rig.engine.enqueue("held", {"until": "never"})
    parent = await command(rig.server.url, "--processes", "2", "--lease", "1h", "--drain-timeout", "0")
    await until(calls)
    os.kill(first := calls()[job.id][0], signal.SIGKILL)

    async def replaced():
        pids = [worker.pid for worker in await rig.engine.list_workers()]
        return len(pids) == len(calls()[job.id]) == 2 and first not in pids

    await until(replaced)
    parent.terminate()
    assert await parent.wait() == 0
    assert endings(await job.get())[:2] == ["lost", "released"]
    assert await rig.engine.list_workers() == []


async def test_children_die_with_their_parent(rig, command, calls):
    await rig.engine.enqueue("held", {"until": "never"})
    parent = await command(rig.server.url, "--processes", "1")
    await until(calls)
    parent.kill()
    # The child shares this pipe, so it ends only when both are gone.
    await asyncio.wait_for(parent.stderr.read(), PATIENCE)


def test_the_commands_options_load_nothing_heavy():
    check = "import sys, callboard.cli as c; c.main(['worker', '-h'], standalone_mode=False)\n"
    check += "assert not {'aiohttp', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
