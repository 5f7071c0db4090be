"""The route for a tenant's recent activity."""

from pydantic import Field

from ..actors.views import ActivityView
from .call import Call
from .queries import Query
from .routing import Routes

routes = Routes("system")


class ActivityQuery(Query):
    seconds: float = Field(600, description="How far back: rounded up to 600, 3600 or, at most, 86400.")


@routes.on("GET", "/activity", query=ActivityQuery, reply=ActivityView)
async def get_activity(call: Call) -> object:
    """Read this tenant's throughput, failures, latency and backlog over time, since the engine started."""
    return await call.service.activity(call.query(ActivityQuery).seconds)
