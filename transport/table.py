"""Every route of the API."""

from typing import Final

from . import (
    cron_routes,
    dead_letter_routes,
    job_routes,
    lease_routes,
    open_routes,
    system_routes,
    workflow_routes,
)
from .remote import routes as remote_routes
from .routing import Route

ROUTES: Final[tuple[Route, ...]] = (
    *workflow_routes.routes,
    *job_routes.routes,
    *lease_routes.routes,
    *dead_letter_routes.routes,
    *cron_routes.routes,
    *system_routes.routes,
    *open_routes.routes,
    *remote_routes.routes,
)
