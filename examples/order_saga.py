"""An order that needs approval if it is large, and is undone if that is refused.

python examples/order_saga.py
"""

import asyncio
from datetime import timedelta

from callboard import App, Context, Engine, Workflow, at

app = App()

# These stand for other services. Keyed by the idempotency key, a repeated attempt changes nothing.
reservations: dict[str, str] = {}
payments: dict[str, int] = {}


@app.task
async def reserve_stock(item: str, ctx: Context) -> str:
    reservations[ctx.idempotency_key] = item
    return ctx.idempotency_key


@app.task
async def release_stock(reservation: str) -> None:
    reservations.pop(reservation, None)


@app.task
async def charge_card(total: int, ctx: Context) -> str:
    payments[ctx.idempotency_key] = total
    return ctx.idempotency_key


@app.task
async def refund(payment: str) -> None:
    payments.pop(payment, None)


@app.task
async def ship(item: str) -> str:
    return f"{item} is on its way"


order = (
    Workflow("order")
    .step("reserve", reserve_stock, compensate=release_stock)
    .step("charge", charge_card, after="reserve", compensate=refund)
    .gate("review", after="charge", when=at("total").gte(1000), timeout=timedelta(days=3), message="Ship it?")
    .step("ship", ship, after="review")
)


async def main() -> None:
    async with Engine("saga.db", app) as engine:
        for item, total, approved in [("mug", 15, False), ("sofa", 1800, True), ("piano", 9000, False)]:
            run = await engine.submit(order, {"item": item, "total": total})
            async for event in run.events():
                if event.state == "waiting_approval" and approved:
                    await run.approve("review", by="sales desk")
                elif event.state == "waiting_approval":
                    await run.reject("review", reason="over the credit limit", by="sales desk")
            print(f"{item}: {(await run.get()).state}")
    print("Reserved:", ", ".join(reservations.values()))
    print("Paid:", sum(payments.values()))


if __name__ == "__main__":
    asyncio.run(main())
