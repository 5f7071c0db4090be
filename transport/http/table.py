"""Every route of the API."""

from typing import Final

from ..rest import dead_letters, health, jobs, leases, runs, schedules, system
from ..rpc import routes as remote_routes
from .routing import Route

ROUTES: Final[tuple[Route, ...]] = (
    *runs.routes,
    *jobs.routes,
    *leases.routes,
    *dead_letters.routes,
    *schedules.routes,
    *system.routes,
    *health.routes,
    *remote_routes.routes,
)
