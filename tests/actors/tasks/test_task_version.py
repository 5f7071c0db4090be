import os
import subprocess
import sys

import pytest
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
    names = {}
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
