"""Routes that send signals."""

from copy import copy
from functools import partial
from typing import Any

from pydantic import Field

from ...actors.contract.registered import Registered
from ...actors.contract.requests import NewRun, NewSignal, check_signal_options
from ...actors.values.transfer import is_large, store
from ...workflow.formats.parse import WireModel, envelope_depth
from ...workflow.options import check_name, seconds
from ...workflow.values.codec import encode
from ..http.call import IDEMPOTENCY_HEADER, LARGE_GRAPH, ApiCall, validate
from ..http.routing import Routes
from . import registered
from .queueflow_shapes import Closed
from .runs import NewWorkflowRun, run_from, store_context

routes = Routes("workflows")


class SendSignal(WireModel):
    name: str = Field(description="The signal's name.")
    data: Any = None
    idempotency_key: str | None = Field(None, description="As the Idempotency-Key header.")


class SendSignalByKey(SendSignal):
    key: str = Field(description="The run's key.")
    hold_secs: float | None = Field(None, description="With no active run, keeps it this long for the next.")
    start: NewWorkflowRun | None = Field(None, description="With no active run, starts this one.")


class SignalSent(Closed):
    """The run that has the signal, or null while it is held."""

    workflow_id: str | None


def _signal(call: ApiCall, body: SendSignal) -> NewSignal:
    data = encode(body.data, "the signal's data", call.limits, apart=True)
    return NewSignal(body.name, data, call.idempotency_key(body.idempotency_key)).checked()


async def _stored(call: ApiCall, signal: NewSignal) -> NewSignal:
    if is_large(signal.data):
        signal.data = await store(signal.data, call.host.blobs, call.tenant)
    return signal


@routes.on("POST", "/workflows/{id}/signal", body=SendSignal, errors=(409,), headers=(IDEMPOTENCY_HEADER,))
async def signal_workflow(call: ApiCall) -> None:
    """Put a signal in a run's inbox. A repeated idempotency key is dropped."""
    signal = await call.checked(lambda call: _signal(call, call.body(SendSignal)))
    await call.service.signal_run(call.id, await _stored(call, signal))


def _by_key(
    call: ApiCall, named: Registered | None = None
) -> tuple[str, NewSignal, float | None, NewRun | None] | str:
    """Gives the name of a registered workflow, if it needs that one as `named`."""
    data = call.json()
    graph = data.pop("start", None) if isinstance(data, dict) else None
    body = validate(SendSignalByKey, data)
    hold = None if body.hold_secs is None else seconds(body.hold_secs, "hold_secs", positive=True)
    start = None if graph is None else run_from(call, copy(graph), named)
    if isinstance(start, str):
        return start
    check_signal_options(hold, start)
    return check_name(body.key, "the key"), _signal(call, body), hold, start


@routes.on(
    "POST",
    "/signals",
    body=SendSignalByKey,
    envelope_depth=lambda limits: envelope_depth(limits) + 1,
    reply=SignalSent,
    errors=(404, 409),
    headers=(IDEMPOTENCY_HEADER,),
)
async def signal_by_key(call: ApiCall) -> object:
    """Send a signal to a key's active run. With none, it is a 404 unless `hold_secs` or `start` is given."""
    request = await call.checked(_by_key, LARGE_GRAPH)
    while isinstance(request, str):
        request = await call.checked(partial(_by_key, named=await registered.find(call, request)))
    key, signal, hold, start = request
    if start is not None:
        await store_context(call, start)
    return {"workflow_id": await call.service.signal_key(key, await _stored(call, signal), hold, start)}
