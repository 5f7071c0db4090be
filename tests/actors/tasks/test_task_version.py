import os
import subprocess
import sys

import pytest
from callboard import App
from callboard.actors.tasks import digest
from callboard.actors.tasks.task_version import DerivedVersion

SOURCE = """
def price(items, rate=2, *, marker=object(), kinds=frozenset("abcdef")):
    def each(item):
        return item * 3
    try:
        total = sum(each(item) for item in items if item in {"x", "y", "z", None})
    except TypeError:
        total = 0
    if total > 10:
        total -= 1
        total += rate
    return round(total)
"""


def version(source, filename="a.py"):
    names = {"__name__": "shop"}
    exec(compile(source, filename, "exec"), names)
    return DerivedVersion(names["price"]).get()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def price", "\n\n# moved\ndef price"),
        ("    def each", '    """Now documented."""\n    # And commented.\n\n    def each'),
        ("        return item * 3", '        "Documented."\n        return item * 3'),
        ("round(total)", "round(\n        total,\n    )"),
        ("    try:\n        total", "    try: total"),
        ("        total += rate", "        pass\n        total += rate"),
    ],
)
def test_layout_does_not_change_the_version(old, new):
    assert old in SOURCE
    assert version(SOURCE.replace(old, new), "elsewhere/b.py") == version(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("> 10", ">= 10"),
        ("> 10", "> 10.0"),
        ("* 3", "* 4"),
        ("rate=2", "rate=3"),
        ("abcdef", "abcde"),
        ('"z"', '"w"'),
        ("round", "abs"),
        ("TypeError", "ValueError"),
        ("items", "things"),
        ("        total += rate", "    total += rate"),
    ],
)
def test_a_change_of_logic_changes_the_version(old, new):
    assert version(SOURCE.replace(old, new)) != version(SOURCE)


def test_the_function_beneath_a_decorator_counts():
    decorated = "import functools\n@functools.cache" + SOURCE
    assert version(decorated) != version(decorated.replace("* 3", "* 4"))


def test_the_version_is_the_same_in_another_process_with_another_hash_seed():
    program = f"from callboard.actors.tasks.task_version import *{SOURCE}print(DerivedVersion(price).get())"
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == version(SOURCE)


GRAPH = """
class Depot:
    def __init__(self, name): self.name, self.routes = name, []
DEPOTS = [Depot(n) for n in range(200)]
for depot in DEPOTS: depot.routes += DEPOTS
DEPOTS[-1].name = 1
def price(): return DEPOTS
"""
CHAIN = """
CHAIN = [1]
for _ in range(5000): CHAIN = [CHAIN, CHAIN]
def price(chain=CHAIN): return CHAIN
"""


@pytest.mark.parametrize("source", [GRAPH, CHAIN], ids=["graph", "chain"])
def test_objects_that_are_shared_or_refer_to_each_other_are_read_once_and_to_the_end(source):
    assert version(source) == version(source) != version(source.replace("1", "2"))


def test_an_apps_tasks_read_a_large_constant_once_between_them():
    reads = []

    class Table(list):
        def __iter__(self):
            reads.append(1)
            return super().__iter__()

    app, table = App(), Table(range(5000))
    assert len({app.task(lambda: table, name=name).version for name in "abc"}) == 1
    assert len(reads) == 1


def test_a_constant_too_large_to_read_shares_its_version_with_no_other(monkeypatch):
    monkeypatch.setattr(digest, "_MOST_PARTS", 100)
    source = "TABLE = [*range(200), 1]\ndef price(): return TABLE"
    assert version(source) != version(source.replace("1]", "2]"))


@pytest.mark.parametrize(
    "source",
    [
        "import functools\n@functools.singledispatch\ndef h(x): ...\nh.register(int, lambda x: %d)",
        "class Pricer:\n def __init__(self, r): self.r = r\n def go(self): ...\nh = Pricer(%d).go",
        "class Pricer:\n __slots__ = ['r']\nh = Pricer()\nh.r = %d",
        "import pydantic\nclass Rate(pydantic.BaseModel):\n r: int\nh = {'a': Rate(r=%d)}",
    ],
    ids=["singledispatch", "instance", "slots", "model"],
)
def test_what_a_constant_holds_counts(source):
    source += "\ndef price(): return h"
    assert version(source % 2) == version(source % 2) != version(source % 9)


@pytest.mark.parametrize(
    "body",
    [
        "if (y := x * K) > 0: return y",
        "lo = hi = x + K",
        "return 0 <= K <= x",
        "x[K] += 1",
        "x[0] = TABLE[x]",
        "x[TABLE[x]] += 1",
        "return x in TABLE or x",
        "return Vat.add(x)",
        "return Vat().update(x)",
    ],
)
def test_reading_a_constant_is_not_taken_for_changing_it(body):
    source = f"K = %d\nTABLE = [K]\nclass Vat:\n add = update = lambda *_: K\ndef price(x):\n {body}"
    assert version(source % 2) != version(source % 9)


@pytest.mark.parametrize(
    "body", ["SEEN[x] = 1", "SEEN[str(x) if x else 0] += 1", "SEEN.pop()", "global SEEN; SEEN = SEEN.copy()"]
)
def test_what_the_task_changes_does_not_count(body):
    source = f"SEEN = [%d]\ndef price(x):\n {body}\n return len(SEEN)"
    assert version(source % 2) == version(source % 9)


def test_a_bound_methods_version_covers_its_instance_but_not_the_library_objects_in_it():
    source = "from pathlib import Path\nclass P:\n def go(self): ...\np=P()\np.x=%d,Path(%r)\nprice=p.go"
    assert version(source % (1, "a")) == version(source % (1, "b")) != version(source % (2, "a"))
