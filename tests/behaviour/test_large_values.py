"""Values that are stored apart, bytes and codecs, through every way in."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest
from callboard import Context, LargeValue, Limits, Workflow, at

ROWS = [{"n": n, "text": "x" * 30} for n in range(600)]
IMAGE = bytes(range(256)) * 1200
LOOK_ALIKES = [
    {"$callboard": "bytes", "base64": "AAAA"},
    {"$callboard": "object", "value": {"$callboard": "codec"}},
    {"$callboard": "large", "blob": "callboard-blob:" + "0" * 64, "type": "json", "size": 1},
    '{\t"$callboard":"bytes","base64":"AAAA"}',
]


class Grid:
    def __init__(self, cells):
        self.cells = cells

    def __eq__(self, other):
        return type(other) is Grid and other.cells == self.cells


@dataclass
class Scan:
    taken: datetime
    pages: list[bytes]
    grid: Grid


async def test_large_values_bytes_and_codecs_come_back_whole_wherever_they_are_read(app, start):
    app.codec(Grid, lambda grid: grid.cells, Grid)
    scan = Scan(datetime(2030, 1, 2, tzinfo=UTC), [IMAGE, b"\xff"], Grid(IMAGE))
    wide = {f"key{n}": n for n in range(3000)}

    @app.task
    async def take(rows: list, small: bytes, alike):
        assert (rows, small, alike) == (ROWS, b"\0\xff", LOOK_ALIKES)
        return scan

    @app.task
    def in_a_thread(take: Scan, ctx: Context):
        return take == scan and ctx.context["rows"] == ROWS

    @app.task
    async def on_the_loop(take: Scan, ctx: Context):
        job = await ctx.enqueue("echo", {"image": IMAGE, **wide}, args=[ROWS, 1])
        return [take == scan and ctx.context["gate"]["data"] == IMAGE and ctx.context["rows"] == ROWS, job]

    @app.task
    async def echo(first, second, ctx: Context):
        return [first, second, ctx.payload, LOOK_ALIKES]

    workflow = Workflow("large")
    workflow.step("take", take, payload={"small": b"\0\xff", "alike": LOOK_ALIKES})
    workflow.gate("gate")
    workflow.step("in_a_thread", in_a_thread, after=["take"])
    workflow.step("on_the_loop", on_the_loop, after=["take", "gate"])
    engine = await start()
    run = await engine.submit(workflow, {"rows": ROWS, "alike": LOOK_ALIKES}, metadata={"id": b"\x01"})
    await run.approve("gate", IMAGE)
    view = await run.wait()
    assert (view.state, view.error, view.metadata) == ("completed", None, {"id": b"\x01"})
    assert view.context["in_a_thread"] is view.context["on_the_loop"][0] is True
    await engine.job(echoed := view.context["on_the_loop"][1]).wait()

    engine = await start()
    view, job = await engine.run(run.id).get(), await engine.job(echoed).get()
    assert view.context["take"] == {"taken": scan.taken.isoformat(), "pages": scan.pages, "grid": scan.grid}
    assert (view.context["alike"], view.steps["gate"].decision.data) == (LOOK_ALIKES, IMAGE)
    assert (job.args, job.payload) == ([ROWS, 1], {"image": IMAGE, **wide})
    assert job.result == [ROWS, 1, job.payload, LOOK_ALIKES]

    (listed,) = (await engine.list_jobs(task="echo")).items
    assert [type(each) for each in (listed.payload, *listed.args)] == [LargeValue, LargeValue, int]
    pages = (await engine.run(run.id).get(load=False)).context["take"]["pages"]
    assert (pages[0].size, pages[1]) == (len(IMAGE), b"\xff")


async def test_rules_look_inside_large_values_and_limits_count_only_references(app, start):
    @app.task
    async def double(row: dict):
        return str(row["n"]) * 20_000 if row["n"] % 100 == 1 else None

    @app.task
    async def measure(results: list):
        return [len(each) for each in results if each]

    @app.task
    async def mark():
        return True

    workflow = Workflow("rules")
    workflow.fan_out("double", double, items_from="table.rows", when=at("table.rows.599.n").eq(599))
    workflow.fan_in("measure", measure, after="double")
    workflow.step("mark", mark, when=at("table.rows.0.n").eq(1))
    engine = await start(limits=Limits(gathered_bytes=30_000))
    rows = [{**row, "text": row["text"] * 9} if n < 20 else {"n": n} for n, row in enumerate(ROWS)]
    view = await (await engine.submit(workflow, {"table": {"rows": rows + [{"n": 0}] * 900}})).wait()
    assert (view.state, view.steps["mark"].reason) == ("completed", "when")
    assert view.context["measure"] == [20_000] + [60_000] * 5


@pytest.mark.parametrize("way_in", ["on_sqlite"], indirect=True)
async def test_a_limit_finds_its_key_inside_a_large_value(app, start):
    running, most, started = set(), {}, asyncio.Queue()
    go = asyncio.Event()

    @app.task(limits=[app.limit("each", concurrent=1, key="order.customer")])
    async def ship(order: dict, number: int):
        running.add(mine := (order["customer"], number))
        most[mine[0]] = max(most.get(mine[0], 0), sum(customer == mine[0] for customer, _ in running))
        started.put_nowait(mine[0])
        await go.wait()
        running.remove(mine)

    wide = {f"line{n}": n for n in range(3000)}
    orders = [
        {"customer": "a"},
        {"customer": "a", **wide},
        {"customer": "b", **wide},
        {**wide, "customer": "b"},
    ]
    engine = await start()
    jobs = await engine.enqueue_many(ship, [{"order": order, "number": n} for n, order in enumerate(orders)])
    assert {await started.get(), await started.get()} == {"a", "b"}
    go.set()
    assert [(await job.wait()).state for job in jobs] == ["completed"] * 4
    assert most == {"a": 1, "b": 1}
