"""The embedded engine again, with the order workflow's handlers written as `def`."""

from contextlib import AbstractAsyncContextManager

from callboard import App

from ..shapes import Result, work
from . import Place, embedded

app = App()


@app.task
def validate(number: int) -> Result:
    return work(number, "validate")


@app.task
def charge(number: int, validate: Result) -> Result:
    return work(number, "charge", [validate])


@app.task
def fraud(number: int, validate: Result) -> Result:
    return work(number, "fraud", [validate])


@app.task
def reserve(number: int, charge: Result, fraud: Result) -> Result:
    return work(number, "reserve", [charge, fraud])


@app.task
def confirm(number: int, reserve: Result) -> Result:
    return work(number, "confirm", [reserve])


@app.task
def ship(number: int, reserve: Result) -> Result:
    return work(number, "ship", [reserve])


def start(place: Place) -> AbstractAsyncContextManager[embedded.Driver]:
    return embedded.start(place, app)
