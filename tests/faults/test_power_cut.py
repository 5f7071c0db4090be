"""A real engine's writes are recorded once. Then the power is cut among them, and another opens what is left.

An engine that recovers is recorded too, and cut in its turn.
"""

import asyncio
import os
import shutil
from collections import Counter
from functools import partial
from random import Random

import apsw
import pytest
from callboard import App, Engine, Workflow
from callboard.persistence import admin
from callboard.persistence.sqlite import file

from tests.api.cluster.rig import everything
from tests.faults.power import Disk, Recorder

SCALE = int(os.environ.get("CALLBOARD_TEST_CUTS", "1"))

app = App()


@app.task
async def echo(text="step"):
    return text


class Lab:
    def __init__(self, folder, recorder):
        self._folder, self._recorder = folder, recorder
        self.store = folder / "store.db"
        self.cuts = Counter()

    def start_from(self, files):
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        for name, data in files.items():
            (self._folder / name).write_bytes(data)
        self._recorder.events = []
        return self._recorder.events

    async def record(self, random):
        """Acknowledgements go among the writes as (kind, id, the state that was shown, if it is final)."""
        events = self.start_from({})

        async def user(engine):
            for _ in range(6):
                parked = await engine.enqueue("unserved", {"x": random.randbytes(3000).hex()}, queue="idle")
                events.append(("told", parked.id, None))
                if random.random() < 0.3:
                    await parked.cancel()
                    events.append(("told", parked.id, "cancelled"))
                if random.random() < 0.5:
                    work = await engine.enqueue(echo, {"text": "job"})
                else:
                    work = await engine.submit(Workflow("w").step("a", echo).step("b", echo, after="a"))
                events.append(("told", work.id, None))
                await work.wait()
                events.append(("told", work.id, "completed"))
                if random.random() < 0.2:
                    await engine.list_jobs()  # It empties the journal into the tables.

        for _ in range(2):
            async with Engine(self.store, app) as engine:
                await asyncio.gather(user(engine), user(engine))
        return events

    async def cut(self, files, events, told, points, random, again=0):
        disk, told = Disk(files), dict(told)
        for point, (kind, name, details) in enumerate(events):
            disk.play(kind, name, details)
            if kind == "told":
                told[name] = details
            for _ in range(points.count(point)):
                left = disk.after_cut(random)
                recovery = await self._reopen(left, told)
                phase = "checkpoint" if name == "store.db" else "commit"
                self.cuts["recovery" if files else phase if told else "creation"] += 1
                if again and left and random.random() < again:
                    await self.cut(left, recovery, told, random.choices(range(len(recovery)), k=3), random)

    async def _reopen(self, files, told):
        events = self.start_from(files)
        async with Engine(self.store, concurrency=0) as engine:
            shown = [*await everything(engine.list_jobs), *await everything(engine.list_runs)]
        states = {each.id: each.state for each in shown}
        lost = {
            id: state for id, state in told.items() if id not in states or state not in (None, states[id])
        }
        assert not lost, "acknowledged work was lost"
        recovery = events.copy()
        assert await admin.check(self.store) == []
        return recovery


@pytest.fixture
def lab(tmp_path, monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(apsw, "Connection", partial(apsw.Connection, vfs="recorder"))
    # A short log is folded into the database, and written over, many times.
    monkeypatch.setattr(file, "_LOG_PAGES", 24)
    monkeypatch.setattr(file, "_LOG_BYTES", 32 * 8192)
    yield Lab(tmp_path / "disk", recorder)
    recorder.unregister()


@pytest.mark.timeout(120 * SCALE)
async def test_no_power_cut_loses_an_acknowledged_call_or_leaves_a_store_that_does_not_open(lab):
    for seed in range(SCALE):
        random = Random(seed)
        events = await lab.record(random)
        first = next(point for point, event in enumerate(events) if event[0] == "told")
        later = range(first, len(events))
        # Just before a flush the most is at risk, and just after an acknowledgement a late flush would show.
        points = [point - 1 for point in range(1, first) if events[point][0].startswith("flush")] * 4
        points += random.choices(range(first), k=20) + random.choices(later, k=40)
        points += random.choices([point for point in later if events[point][0] == "told"], k=40)
        points += random.choices([point for point in later if events[point][1] == "store.db"], k=40)
        await lab.cut({}, events, {}, points, random, again=0.12)
    assert min(lab.cuts[phase] for phase in ("creation", "commit", "checkpoint", "recovery")) >= 20
    assert lab.cuts.total() >= 200


async def test_without_a_flush_in_each_commit_a_cut_does_lose_some(lab, monkeypatch):
    def prepare(database, path, real=file._prepare):
        real(database, path)
        database.connection.pragma("synchronous", "NORMAL")

    monkeypatch.setattr(file, "_prepare", prepare)
    events = await lab.record(Random(0))
    points = [point for point, event in enumerate(events) if event[0] == "told"]
    with pytest.raises(AssertionError, match="acknowledged work was lost"):
        await lab.cut({}, events, {}, points, Random(0))
