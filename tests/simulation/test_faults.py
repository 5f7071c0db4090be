"""Faults that the simulation found, each in its shortest form."""

import asyncio

import pytest
from callboard import NotFound, Unavailable
from callboard.actors.contract.requests import NewJob, NewSchedule, WorkerProfile
from callboard.actors.leader.leader import lead
from callboard.actors.leader.options import LeaderOptions
from callboard.persistence.schema import JOBS
from callboard.persistence.store import Deposed

from tests.actors.leader_rig import leader_rig, spin
from tests.model.rig import Rig


class SharedStore:
    """One process's way to a store that a rival can take over."""

    def __init__(self, store):
        self._store = store
        self.leads = True

    def __getattr__(self, name):
        return getattr(self._store, name)

    def is_leading(self):
        return self.leads


async def test_a_leader_that_is_overtaken_in_recovery_is_deposed_whatever_it_read():
    rig = Rig()
    async with rig:
        await rig.service.enqueue([NewJob("task")])
        await rig.leader.flush()
    slow, epoch = SharedStore(rig.store), await rig.store.try_lead()

    async def select(query):
        rows = await rig.store.select(query)
        if slow.leads and query.table is JOBS:
            slow.leads = False
            async with rig:
                assert await rig.leader.work.claim(WorkerProfile("worker"), 1, 30, wait=0)
                await rig.leader.flush()
        return rows

    slow.select = select
    with pytest.RaisesGroup(Deposed):
        async with lead(slow, epoch, LeaderOptions(is_dead=lambda _: True)):
            pass


async def test_a_deposed_leader_does_not_deny_what_its_successor_may_have():
    async with Rig() as rig:
        await rig.settle()
        rig.store.is_leading = lambda: False
        for read, id in (("get_run", "0" * 24), ("get_job", "0" * 24), ("get_dead_letter", 1)):
            with pytest.raises(Unavailable):
                await getattr(rig.service, read)(id)


async def test_a_write_is_not_told_that_something_is_gone_before_that_is_stored():
    async with leader_rig() as rig:
        await rig.start()
        service = rig.leader.service()
        id = await service.create_schedule(NewSchedule("nightly", "0 3 * * *", job=NewJob("task")))
        rig.store.before_commit.shut()
        first = asyncio.create_task(service.delete_schedule(id))
        await rig.store.before_commit.entered()
        second = asyncio.create_task(service.delete_schedule(id))
        await spin()
        answered_early = second.done()
        rig.store.before_commit.open()
        await first
        with pytest.raises(NotFound):
            await second
        assert not answered_early


async def test_a_deposed_leader_does_not_act_on_its_successors_job():
    old, new = Rig(), Rig()
    new.store = old.store
    async with old:
        await old.service.enqueue([NewJob("task")])
        await old.settle()
        old.hub.journal.store = SharedStore(old.store)
        old.hub.journal.store.leads = False
        async with new:
            (id,) = await new.service.enqueue([NewJob("task")])
            await new.leader.flush()
            with pytest.raises(Unavailable, match="no longer leads"):
                await old.service.cancel_job(id)
