"""To be deleted once nothing imports it."""

from .workers import LocalWorkService

ReleaseCalls = LocalWorkService
