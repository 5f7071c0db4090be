"""The tasks of order.json.

    callboard run examples/order.json --app examples.order_app:app

Add `--context '{"fail": "fraud"}'`, or confirm or ship, to see that step's failure policy at work.
"""

from decimal import Decimal

from callboard import App, Context, NonRetryable
from pydantic import BaseModel

app = App()


class Order(BaseModel):
    id: int
    total: Decimal
    items: list[str]


@app.task
async def validate_order(order_id: int) -> Order:
    return Order(id=order_id, total=Decimal("59.90"), items=["kettle", "mug"])


@app.task
def charge_payment(validate: Order, ctx: Context) -> dict:
    # A payment service that is given this key charges once, however often the step is tried.
    return {"charged": validate.total, "reference": ctx.idempotency_key}


@app.task
async def fraud_check(validate: Order, fail: str = "") -> dict:
    if fail == "fraud":
        raise NonRetryable(f"order {validate.id} looks fraudulent")
    return {"score": 0.02}


@app.task
async def reserve_stock(validate: Order) -> list[str]:
    return validate.items


@app.task
async def send_confirmation(charge: dict, fail: str = "") -> dict:
    if fail == "confirm":
        raise NonRetryable("the address does not take mail")
    return {"receipt": charge["reference"]}


@app.task
async def notify_warehouse(reserve: list[str], fail: str = "") -> dict:
    if fail == "ship":
        raise NonRetryable("the warehouse is closed")
    return {"parcels": len(reserve)}
