"""Two releases of a task run side by side, and neither is given a job whose arguments it would drop."""

from dataclasses import dataclass

import pytest
from callboard import Context, Workflow
from callboard.actors.contract.requests import WorkerProfile
from callboard.actors.paging import overflow
from callboard.actors.queues import compatibility
from callboard.actors.queues.worker_registry import FORGOTTEN_AFTER
from callboard.actors.tasks.task import Task
from callboard.workflow.definition.task_spec import Parameter
from pydantic import BaseModel, Field, RootModel, TypeAdapter

from tests.actors.leader_rig import payloads


def old(n): ...
def new(n, carrier="standard"): ...
def old_with_context(n, ctx: Context): ...
def open_ended(n, **more): ...
def demanding(n, carrier): ...
def renamed(n, courier="standard"): ...


@dataclass
class Parcel:
    weight: int


@dataclass
class FragileParcel(Parcel):
    fragile: bool = False


class Order(BaseModel):
    parcels: dict[str, list[Parcel]] = {}
    replaces: "Order | None" = None


class UrgentOrder(Order):
    urgent: bool = Field(False, alias="isUrgent")


class FragileOrder(Order):
    parcels: dict[str, RootModel[list[FragileParcel]]] = {}


def plain(order: Order): ...
def urgent(order: UrgentOrder | None): ...
def fragile(order: FragileOrder): ...
def untyped(order): ...


async def join(rig, function, queues=None, limits=()):
    declaration = Task(function, name="ship", limits=limits).declaration
    await rig.work.attach(WorkerProfile(function.__name__, queues, (declaration,)))


async def claim(rig, function, most=100):
    return await rig.work.claim(function.__name__, most, 1000, 0)


@pytest.mark.parametrize(
    ("worse", "better", "job", "why"),
    [
        (old, new, {"payload": {"n": 1, "carrier": "air"}}, "reads 'carrier'"),
        (old, new, {"args": [1, "air"]}, "reads argument 2"),
        (old_with_context, new, {"payload": {"n": 1, "carrier": "air"}}, "reads 'carrier'"),
        (old, open_ended, {"payload": {"n": 1, "carrier": "air"}}, "reads its whole payload"),
        (demanding, old, {"payload": {"n": 1}}, "needs no more arguments than it has"),
        (plain, urgent, {"payload": {"order": {"isUrgent": True}}}, "reads 'order.isUrgent'"),
        (plain, untyped, {"args": [{"urgent": True}]}, "reads argument 1.urgent"),
        (
            plain,
            fragile,
            {"payload": {"order": {"parcels": {"a": [{"weight": 1, "fragile": True}]}}}},
            "reads 'order.parcels.a.fragile'",
        ),
    ],
)
async def test_a_job_waits_for_the_worker_that_reads_its_arguments(rig, worse, better, job, why):
    engine = await rig.start()
    await join(rig, worse)
    await join(rig, better)
    job = await engine.enqueue("ship", **job)
    assert await claim(rig, worse) == []
    assert (await job.get()).waiting_for == f"it waits for a free worker whose version of task 'ship' {why}"
    assert [each.job_id for each in await claim(rig, better)] == [job.id]


async def test_a_step_waits_for_the_worker_that_reads_its_input(rig):
    engine = await rig.start()
    await join(rig, old)
    await join(rig, new)
    flow = Workflow("order")
    flow.step("ship", "ship")
    await engine.submit(flow, {"n": 1, "carrier": "air"})
    plain = await engine.submit(flow, {"n": 2, "read_by_neither": True})
    assert [each.run_id for each in await claim(rig, old)] == [plain.id]
    assert len(await claim(rig, new)) == 1


async def test_only_a_step_that_has_the_new_field_waits_for_the_model_that_reads_it(rig):
    engine = await rig.start()
    await join(rig, plain)
    await join(rig, urgent)
    flow = Workflow("order").step("ship", "ship")
    await engine.submit(flow, {"order": {"urgent": True}})
    usual = await engine.submit(flow, {"order": {"parcels": {"a": [{"weight": 1}]}, "read_by_neither": 1}})
    assert [each.run_id for each in await claim(rig, plain)] == [usual.id]
    assert len(await claim(rig, urgent)) == 1


def test_a_parameter_that_was_stored_without_fields_loads():
    stored = '{"name": "n", "required": true, "positional": true}'
    assert TypeAdapter(Parameter).validate_json(stored) == Parameter("n", fields=())


async def test_jobs_that_are_passed_over_keep_their_order_and_hold_up_no_others(rig, monkeypatch):
    monkeypatch.setattr(overflow, "MOST_PASSED_OVER", 3)
    engine = await rig.start()
    await join(rig, old)
    await join(rig, new)
    jobs = await engine.enqueue_many("ship", [{"n": n, "carrier": "air"} for n in range(10)])
    await engine.enqueue_many("ship", [{"n": 10}, {"n": 11}])
    assert payloads(await rig.work.claim("old", 1, 1000, 20)) == [10]
    await jobs[1].cancel()
    assert payloads(await claim(rig, new)) == [0, *range(2, 10), 11]


async def test_a_limit_and_a_deploy_together_strand_no_job(rig):
    limits = [rig.app.limit("one", concurrent=1)]
    engine = await rig.start()
    await join(rig, old, limits=limits)
    await join(rig, new, limits=limits)
    await engine.enqueue_many("ship", [{"n": n} | ({"carrier": "air"} if n % 2 else {}) for n in range(6)])
    olds, news = [], []
    for _ in range(6):
        by_old, by_new = await claim(rig, old), await claim(rig, new)
        assert len(by_old + by_new) == 1
        olds, news = olds + payloads(by_old), news + payloads(by_new)
        await rig.report(by_old + by_new)
    assert (olds, news) == ([0, 2, 4], [1, 3, 5])


@pytest.mark.parametrize("leaves", ["detaches", "goes silent"])
async def test_the_job_is_freed_when_the_last_worker_that_reads_it_leaves(rig, leaves):
    engine = await rig.start()
    await join(rig, old)
    await join(rig, new)
    await engine.enqueue("ship", {"n": 1, "carrier": "air"})
    assert await claim(rig, old) == []
    if leaves == "detaches":
        await rig.work.detach("new")
    else:
        await rig.advance(FORGOTTEN_AFTER - 5)
        assert await claim(rig, old) == []
        await rig.advance(7)
    assert payloads(await claim(rig, old)) == [1]


async def test_no_job_waits_for_a_worker_that_is_no_better_or_serves_another_queue(rig):
    engine = await rig.start()
    await join(rig, new, queues=("default",))
    await join(rig, renamed, queues=("default", "slow"))
    await engine.enqueue("ship", {"n": 1, "carrier": "air", "courier": "air"})
    await engine.enqueue("ship", {"n": 2, "carrier": "air"}, queue="slow")
    assert sorted(payloads(await claim(rig, renamed))) == [1, 2]


async def test_a_new_leader_gives_the_last_ones_workers_time_to_reach_it(rig):
    await rig.start()
    await join(rig, new)
    await rig.engine.enqueue_many("ship", [{"n": 1, "carrier": "air"}, {"n": 2}])
    await rig.start()
    await join(rig, old)
    assert payloads(await claim(rig, old)) == [2]
    await rig.advance(compatibility.EXPECTED_FOR + 1)
    assert payloads(await claim(rig, old)) == [1]
