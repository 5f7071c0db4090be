"""What a handler loads and stores, wherever it runs."""

from threading import current_thread

import pytest
from callboard import App, Context, EncodingError, InvalidInput
from callboard.actors.values.transfer import store
from callboard.workflow.values.codec import decode, encode
from callboard.workflow.values.custom_types import BY_TYPE
from callboard.workflow.values.loading import load
from pydantic import BaseModel

from tests.actors.worker_rig import working

FIRST, SECOND = b"\xff" * 3_000_000, ["row"] * 5000


class Money:
    def __init__(self, cents):
        self.cents = cents


class Receipt(BaseModel, arbitrary_types_allowed=True):
    total: Money
    scan: bytes


app = App()
app.codec(Money, lambda money: money.cents, Money)


@app.task(executor="process")
def in_a_process(first: bytes, price: Money, ctx: Context):
    ctx.enqueue_blocking("next", {"rows": ctx.context["second"]})
    return {"same": first, "twice": Money(price.cents * 2)}


def in_a_thread(ctx: Context):
    return len(ctx.context["sec" + ctx.step])


async def by_parameter(second: list, ctx: Context):
    return len(second) * ctx.attempt


async def by_literal(ctx: Context):
    return len(ctx.context["second"])


async def passed_on(ctx: Context):
    return await by_literal(ctx)


async def start(rig, task=None, **fields):
    delivery = rig.delivery(task, step="ond", **fields)
    values = {"first": FIRST, "second": SECOND}
    delivery.context = {
        name: await store(encode(it, name, apart=True), rig, "acme") for name, it in values.items()
    }
    return delivery


async def outcome_of(rig, delivery):
    rig.worker.deliver([delivery])
    return await rig.outcome(delivery.job_id)


async def test_a_process_loads_and_stores_through_its_worker_and_stores_nothing_twice():
    async with working(in_a_process) as rig:
        outcome = await outcome_of(rig, await start(rig, payload={"price": Money(4)}))
    result = load(outcome.result, lambda names: [rig.blobs[name] for name in names])
    assert (result["same"] == FIRST, result["twice"].cents) == (True, 8)
    assert sorted(map(len, rig.blobs.values())) == [len(encode(SECOND, "")), len(FIRST)]
    assert len(outcome.result) + len(rig.enqueued[0][1].payload) < 500


@pytest.mark.parametrize(
    ("handler", "reads"), [(in_a_thread, 1), (by_parameter, 1), (by_literal, 1), (passed_on, 2)]
)
async def test_a_handler_loads_what_it_can_read_and_only_a_value_that_it_reads_can_fail_it(handler, reads):
    async with working(handler) as rig:
        delivery = await start(rig)
        del rig.blobs[decode(delivery.context["first"]).blob]
        assert (await outcome_of(rig, delivery)).result == "5000"
        assert len(rig.blobs_read) == reads
    async with working(handler) as rig:
        delivery = await start(rig)
        del rig.blobs[name := decode(delivery.context["second"]).blob]
        outcome = await outcome_of(rig, delivery)
        assert (outcome.ending, f"the large value {name} is missing" in outcome.error) == ("refused", True)


async def test_a_model_may_hold_bytes_and_a_codecs_type_and_bytes_are_not_taken_for_text():
    async def total(receipt: Receipt, note: str = ""):
        return [receipt.total.cents, receipt.scan]

    receipt = Receipt(total=Money(3), scan=b"\xff")
    async with working(total) as rig:
        assert await rig.result(payload={"receipt": receipt}) == [3, b"\xff"]
        outcome = await rig.attempt(payload={"receipt": receipt, "note": b"text"})
        assert outcome.error.endswith("does not fit: bytes would be changed to str")
        delivery = rig.delivery(payload={"receipt": receipt})
        delivery.payload = delivery.payload.replace("Money", "Coins")
        assert "has no codec named 'Coins'" in (await outcome_of(rig, delivery)).error


def test_a_codec_that_fails_or_clashes_is_named():
    with pytest.raises(EncodingError, match=r"at a: codec 'Money' could not encode it: AttributeError"):
        encode({"a": Money.__new__(Money)}, "the result")
    with pytest.raises(InvalidInput, match="already has another codec, 'Money'"):
        App().codec(Money, str, Money)
    with pytest.raises(InvalidInput, match="no JSON form of its own"):
        App().codec(dict, str, dict)


async def test_a_codec_runs_off_the_loop_and_a_long_result_is_still_checked(monkeypatch):
    threads = []
    codec = BY_TYPE[Money]
    monkeypatch.setitem(BY_TYPE, Money, codec._replace(encode=lambda _: threads.append(current_thread())))

    async def give(long: bool):
        return [float("nan")] * 100_000 if long else {"price": [Money(1)]}

    async with working(give) as rig:
        assert (await rig.attempt(payload={"long": False})).ending == "completed"
        assert len(threads) == 1 and threads[0] is not current_thread()
        assert "at [0]: nan is not a finite number" in (await rig.attempt(payload={"long": True})).error
