"""A derived version covers the project's own code and constants, so an edit to them misses the cache."""

import importlib
import os
import subprocess
import sys

import pytest
from callboard import Engine

FILES = {
    "reach_shop.py": """
import dataclasses, functools, re, threading
from decimal import Decimal
import pydantic
from callboard import App, Workflow
import reach_rates
from reach_rates import rounded
from reach_library import outside

app = App()
SIZES = {"small": (1, Decimal("1.5")), "kinds": {"a", "b", "c"}}
CODE = re.compile("[a-z]+")
UNUSED = "unused"
LOCK = threading.Lock()
calls, memo, count = [], {}, 0

class Base:
    FEE = 11
    def fee(self): return self.FEE + 12

class Pricer(Base):
    def __init__(self): self.margin = 13
    @property
    def tip(self): return 14

class Order(pydantic.BaseModel):
    units: int = 15
    def weight(self): return 16

@dataclasses.dataclass
class Settings:
    discount: int

pricer, settings = Pricer(), Settings(17)

@functools.cache
def cached(n): return cached(n - 1) if n else 18

def scaled(by):
    def scale(n): return n * by
    return scale

triple = scaled(19)
STEPS = [lambda: 20]

@app.task
def price(order: "Order"):
    global count
    from reach_late import late
    with LOCK:
        count += 1
        calls.append(count)
        memo[count] = SIZES, CODE
    parts = [reach_rates.TAX, pricer.fee(), pricer.margin, pricer.tip, order.units, order.weight()]
    parts += [settings.discount, cached(1), triple(1), STEPS[0](), late(), outside(), below()]
    return rounded(sum(parts))

quote = Workflow("quote").step("first", price, cache=True)

def below(extra=21): return extra + 22

quote.step("second", price, after="first")
""",
    "reach_rates.py": """
TAX = 23
PLACES = 24
def rounded(n): return round(n, PLACES)  # A comment.
def unrelated(): return 25
""",
    "reach_late.py": "def late(): return 26",
    "site-packages/reach_library.py": "def outside(): return 27",
}


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Writes the project with one edit, and imports it afresh."""
    (tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.startswith("reach_")]:
            del sys.modules[name]

    def load(old="", new=""):
        assert not old or sum(source.count(old) for source in FILES.values()) == 1
        for name, source in FILES.items():
            (tmp_path / name).write_text(source.replace(old, new))
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("reach_shop")

    yield load
    forget()


@pytest.mark.parametrize(
    ("old", "new"),
    [*((str(n), "99") for n in (*range(11, 25), 26)), ('"1.5"', '"1.6"'), ('"c"', '"d"'), ("a-z", "a-y")],
)
def test_an_edit_to_what_the_task_reaches_changes_its_version(release, old, new):
    assert release().price.version != release(old, new).price.version


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("25", "99"),
        ("27", "99"),
        ('"unused"', "1"),
        ("# A comment.", "\n\n"),
        ("[], {}, 0", "[1], {1: 2}, 3"),
    ],
)
def test_other_code_libraries_and_state_do_not(release, old, new):
    assert release().price.version == release(old, new).price.version


def test_another_process_derives_the_same_version(release, tmp_path):
    version = release().price.version
    path = os.pathsep.join(map(str, (tmp_path, tmp_path / "site-packages")))
    printed = subprocess.check_output(
        [sys.executable, "-c", "import reach_late, reach_shop; print(reach_shop.price.version)"],
        env=os.environ | {"PYTHONHASHSEED": "12345", "PYTHONPATH": path},
        text=True,
    )
    assert printed.strip() == version


async def test_a_cached_step_runs_again_after_its_helper_or_constant_is_edited(release, tmp_path):
    async def first_step(shop):
        async with Engine(tmp_path / "store.db", shop.app) as engine:
            run = await (await engine.submit(shop.quote, {"order": {}})).wait()
        return run.steps["first"].state, run.context["first"]

    assert await first_step(release()) == ("completed", 274)
    assert await first_step(release()) == ("cache_hit", 274)
    assert await first_step(release("22", "122")) == ("completed", 374)
    assert await first_step(release("23", "223")) == ("completed", 474)
