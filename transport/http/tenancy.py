"""What a tenant is shown of the workers, which all tenants share."""

from dataclasses import replace

from ...actors.contract.views import WorkerView
from .call import ApiCall


async def visible_workers(call: ApiCall) -> list[WorkerView]:
    """A queue is often named for its tenant. So where there may be several, each sees only its own queues.

    The rule does not look at what the others have used, or a worker's absence would tell of that.
    """
    service = call.host.service(call.tenant)
    workers = await service.list_workers()
    if not call.api.credentials.has_several_tenants:
        return workers
    own = {queue.name for queue in await service.list_queues()}
    return [
        replace(worker, queues=worker.queues and [name for name in worker.queues if name in own])
        for worker in workers
        if worker.queues is None or not own.isdisjoint(worker.queues)
    ]
