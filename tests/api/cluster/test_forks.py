"""Real forks, in programs of their own."""

import subprocess
import sys
from textwrap import dedent

import pytest

from tests.api.cluster.rig import PATIENCE

PREAMBLE = """
import asyncio, os, signal, sys, time
from callboard import App, Engine, Unavailable, blocking

STORE, app = sys.argv[1], App()

@app.task
def double(n: int):
    return 2 * n

def reap(pid):
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
"""


def run(store, script):
    command = [
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        "-c",
        PREAMBLE + dedent(script),
        str(store),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_preloading_server_forks_workers_that_each_open_their_own(tmp_path):
    script = """
        engine = blocking.Engine(STORE, app)
        engine.start()
        workers = []
        for n in range(2):
            if pid := os.fork():
                workers.append(pid)
                continue
            try:
                engine.stats()
            except Unavailable as error:
                assert "forked" in str(error)
            else:
                sys.exit("the child used its parent's engine")
            engine.close()
            with blocking.Engine(STORE, app) as own:
                assert own.role == "follower"
                assert own.enqueue(double, {"n": n}).wait().result == 2 * n
            sys.exit()
        for pid in workers:
            reap(pid)
        print(engine.role, engine.enqueue(double, {"n": 4}).wait().result, len(engine.list_jobs().items))
    """
    assert run(tmp_path / "store.db", script) == ["leader", "8", "3"]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="asyncio itself hangs in such a child")
@pytest.mark.parametrize(
    ("store", "role"), [("sqlite", "follower"), ("postgres", "leader")], indirect=["store"]
)
def test_a_child_that_unwinds_through_its_parents_engine_does_it_no_harm(store, role):
    script = f"""
        async def main():
            async with Engine(STORE, app) as first, Engine(STORE, app) as second:
                engine = first if first.role == {role!r} else second
                await (await engine.enqueue(double, dict(n=1))).wait()
                if not (pid := os.fork()):
                    assert not engine.is_open
                    sys.exit()
                await asyncio.to_thread(reap, pid)
                async with Engine(STORE) as third:
                    jobs = [await each.enqueue(double, dict(n=2)) for each in (first, second, third)]
                    print(engine.role, *[(await job.wait()).result for job in jobs])

        asyncio.run(main())
    """
    assert run(store, script) == [role, "4", "4", "4"]


def test_a_child_can_open_the_engine_that_it_inherited_and_take_over_from_its_parent(tmp_path):
    script = """
        import threading

        engine = Engine(STORE, app)

        async def in_child(parent):
            try:
                await engine.stats()
            except Unavailable as error:
                print("forked" in str(error))
            async with engine:
                print(engine.role)
                os.kill(parent, signal.SIGKILL)
                job = await engine.enqueue(double, dict(n=3))
                while engine.role != "leader":
                    await asyncio.sleep(0.005)
                print((await job.wait()).result, engine.role, flush=True)

        async def in_parent():
            async with engine:
                if not os.fork():
                    thread = threading.Thread(target=asyncio.run, args=(in_child(os.getppid()),))
                    thread.start()
                    thread.join()
                    os._exit(0)
                await asyncio.sleep(30)

        if pid := os.fork():
            os.waitpid(pid, 0)
        else:
            asyncio.run(in_parent())
    """
    assert run(tmp_path / "store.db", script) == ["True", "follower", "6", "leader"]
