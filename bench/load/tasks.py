"""The app that every node runs. Each handler notes in the ledger that it ran."""

import asyncio
import ctypes
import os
import time
import zlib
from collections import Counter
from random import Random

from callboard import App

from . import ledger, turns
from .ledger import note

app = App()
UNSERVED = "elsewhere"
REMOTE_QUEUE = "remote"
MAILS_A_MINUTE = 100
PER_CUSTOMER = 2
ALL_CUSTOMERS = 60
JOBS_OF_A_CUSTOMER = 5
"""That many in a row share a customer, so that the keyed limit binds."""
WORK_SECONDS = 0.05
MOST_STEPS = 1000

mail_rate = app.limit("mail", rate=(MAILS_A_MINUTE, 60))
per_customer = app.limit("per-customer", concurrent=PER_CUSTOMER, key="customer")
all_customers = app.limit("all-customers", concurrent=ALL_CUSTOMERS)
_in_flight: Counter[int] = Counter()

if os.environ.pop(turns.SWITCH_VARIABLE, None):  # popped, so that the node's children are not timed
    turns.time_turns()


@app.task(queue="probes")
async def probe(sent: int, hold: float = 0) -> None:
    note("probe", sent)
    await asyncio.sleep(hold)


@app.task
async def instant(number: int) -> int:
    note("instant", number)
    return number


@app.task
async def occupy(number: int, until: str) -> None:
    """Keeps its slot until the ledger has an entry of that kind."""
    note("occupy", number)
    while not ledger.count(until):
        await asyncio.sleep(0.01)


@app.task
async def work(number: int, step: int = 0, seconds: float = WORK_SECONDS) -> None:
    note("work", number * MOST_STEPS + step)
    await asyncio.sleep(seconds)


@app.task(limits=[mail_rate, per_customer], queue="mail")
async def mail(number: int, customer: int) -> None:
    note("mail", number)


@app.task(limits=[per_customer, all_customers], queue="limited")
async def limited(number: int, customer: int) -> None:
    _in_flight[customer] += 1
    note("limited", number, _in_flight[customer], sum(_in_flight.values()))
    await asyncio.sleep(0)
    _in_flight[customer] -= 1
    if not _in_flight[customer]:
        del _in_flight[customer]


@app.task
def compute(number: int, seconds: float) -> int:
    note("compute", number)
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(n * n for n in range(2000))
    return number


@app.task
def hold_gil(number: int, seconds: float) -> int:
    note("hold_gil", number)
    ctypes.PyDLL(None).usleep(round(seconds * 1e6))  # unlike CDLL, PyDLL keeps the GIL during a call
    return number


@app.task(executor="process", queue="heavy")
def render(number: int) -> None:
    note("render", number)
    time.sleep(1)


def noise(number: int, size: int) -> bytes:
    """Does not compress, and differs for each number."""
    random, piece = Random(number), 1 << 20
    return b"".join(random.randbytes(min(piece, size - start)) for start in range(0, size, piece))


def text(number: int, size: int) -> str:
    """Compresses to half."""
    return noise(number, size // 2).hex()


@app.task
def make_bytes(number: int, size: int) -> bytes:
    data = noise(number, size)
    note("make_bytes", number, zlib.crc32(data))
    return data


@app.task(queue=REMOTE_QUEUE)
def pass_remotely(made: bytes) -> bytes:
    note("pass_remotely", 0)
    return made


@app.task
def pass_locally(passed: bytes) -> bytes:
    note("pass_locally", 0)
    return passed


@app.task
def checksums(parts: list[bytes]) -> None:
    sums = [zlib.crc32(part) for part in parts]
    note("checksums", 0, len(sums), zlib.crc32(repr(sums).encode()))


@app.task
def make_text(number: int, step: int, size: int) -> str:
    note("make_text", number * MOST_STEPS + step)
    return text(number * MOST_STEPS + step, size)


@app.task(queue="padded")
async def measure_pad(number: int, pad: str) -> int:
    note("measure_pad", number)
    return zlib.crc32(pad.encode())
