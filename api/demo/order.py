"""The order that `callboard demo` runs. Its tasks only pretend to call other services."""

import asyncio
from typing import Any

from ..actors.worker.context import Context
from ..app import App
from ..workflow.definition.builder import Workflow

app = App()


async def _call_out(seconds: float, ctx: Context) -> None:
    await asyncio.sleep(seconds * ctx.context.get("pace", 1))


@app.task
async def validate_order(order_id: int, ctx: Context) -> dict[str, Any]:
    await _call_out(0.3, ctx)
    return {"id": order_id, "total": "59.90", "items": ["kettle", "mug"]}


@app.task(max_retries=4, retry_delay=0.8)
async def charge_payment(validate: dict[str, Any], ctx: Context) -> dict[str, Any]:
    await _call_out(0.4, ctx)
    if ctx.attempt == 1:
        raise ConnectionError("the payment gateway did not answer")
    return {"charged": validate["total"], "reference": ctx.idempotency_key}


@app.task
async def fraud_check(ctx: Context) -> dict[str, Any]:
    await _call_out(0.7, ctx)
    return {"score": 0.02}


@app.task
async def reserve_stock(validate: dict[str, Any], ctx: Context) -> dict[str, Any]:
    await _call_out(0.3, ctx)
    return {"reserved": validate["items"]}


@app.task
async def send_confirmation(charge: dict[str, Any], ctx: Context) -> dict[str, Any]:
    await _call_out(0.3, ctx)
    return {"receipt": charge["reference"]}


@app.task
async def notify_warehouse(reserve: dict[str, Any], ctx: Context) -> dict[str, Any]:
    await _call_out(0.5, ctx)
    return {"parcels": len(reserve["reserved"])}


order = (
    Workflow("order")
    .step("validate", validate_order)
    .step("charge", charge_payment, after="validate")
    .step("fraud", fraud_check, after="validate")
    .step("reserve", reserve_stock, after=["charge", "fraud"])
    .step("confirm", send_confirmation, after="reserve", on_failure="skip")
    .step("ship", notify_warehouse, after="reserve", on_failure="continue")
)
