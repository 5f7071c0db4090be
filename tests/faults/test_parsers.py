"""Valid input, mutated from a seed. A parser takes it or names the cause, and raises nothing else."""

import json
import os
from contextlib import suppress
from random import Random

import pytest
from callboard import Engine, InvalidInput, StoreError, Workflow
from callboard.persistence.open import is_file
from callboard.persistence.postgres.url import parse
from callboard.workflow.cron_expression import timetable
from callboard.workflow.definition.predicate import Predicate, PredicateError
from callboard.workflow.files import load_workflow
from callboard.workflow.formats.parse import from_graph

ROUNDS = int(os.environ.get("CALLBOARD_TEST_FUZZ", "400"))
pytestmark = pytest.mark.timeout(120 + ROUNDS // 50)

SPLINTERS = [
    *"\0\t\n\r \"'\\/:,;.#&*!|>%@?=-+[]{}~^$0179LW\u0661\u00b2\u2028\ufeff\U0001f642\ud800",
    *("null", "true", "1e999", "-0", "9" * 5000, "<<: ", "!!binary ", "!!set ", "&a ", "*a", "---\n", "? "),
    *("\\ud800", "\\u0000", "\\U99999999", "%00", "%ff", "/0", "%YAML 1.3\n", "0x", "0o9", ".inf", "_"),
]
ODD = [
    None,
    True,
    0,
    -1,
    0.5,
    2**63,
    1e308,
    "",
    " ",
    "a",
    "a.b",
    "\0",
    "_parent",
    [],
    [[]],
    [None],
    {},
    {"": {}},
]

WHEN = {
    "all": [{"path": "n", "op": "gt", "value": 1}, {"not": {"path": ["l", "0"], "op": "in", "value": [1]}}]
}
WIRE = {
    "name": "w",
    "version": 1,
    "timeout_secs": 9,
    "context": {"n": 2},
    "steps": [
        {"name": "a", "task_name": "t", "args": [1], "cache": 5, "config": {"priority": 1, "timeout": 2}},
        {"name": "b", "task_name": "t", "depends_on": ["a"], "fan_out": {"path": "a.x", "tolerate": 1}},
        {"name": "c", "task_name": "t", "depends_on": "b", "fan_in": True, "when": WHEN},
        {"name": "d", "gate": {"timeout_secs": 1, "message": "m"}, "on_failure": "skip"},
        {"name": "e", "workflow": {"name": "x", "steps": [{"name": "z", "sleep_secs": 1}]}},
        {"name": "f", "task_name": "t", "depends_on": ["a"], "gathers": ["a"], "compensate": "u"},
    ],
}
YAML = """\
name: w
context: &c {n: 2, when: 2026-01-02, s: "a\\tb"}
steps:
  - name: a
    task_name: t
    payload: {<<: *c, list: [1, 2.5, ~]}
    metadata:
      note: |
        text
"""


def mutated_text(random, text):
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(text) + 1)
        piece = random.choice([*SPLINTERS, "", "", text[random.randrange(at + 1) : at]])
        text = text[:at] + piece + text[at + random.choice([0, 0, 1, 1, 4]) :]
    return text


def mutated_tree(random, tree):
    if not tree or not isinstance(tree, dict | list) or random.random() < 0.1:
        return random.choice(ODD)
    tree = tree.copy()
    key = random.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if random.random() < 0.1:
        del tree[key]
    else:
        tree[key] = mutated_tree(random, tree[key])
    return tree


def inputs(mutate, *valid):
    random = Random(7)
    yield from valid
    for _ in range(ROUNDS):
        yield mutate(random, random.choice(valid))


def taken(parser, candidates, refusal=InvalidInput):
    """What the parser made of those that it took. It must take some and refuse some."""
    made, refused = [], 0
    for candidate in candidates:
        try:
            made.append(parser(candidate))
        except refusal as error:
            refused += 1
            assert 0 < len(str(error)) < 2000, ascii(candidate)[:1000]
        except Exception as error:
            error.add_note(f"The input was {ascii(candidate)[:1000]}")
            raise
    assert made and refused
    return made


@pytest.mark.parametrize(
    ("filename", "texts"),
    [
        ("w.json", lambda: inputs(mutated_text, json.dumps(WIRE))),
        ("w.json", lambda: map(json.dumps, inputs(mutated_tree, WIRE))),
        ("w.yaml", lambda: [*inputs(mutated_text, YAML), YAML.replace("*c", "*" + "c" * 5000)]),
    ],
    ids=["JSON text", "JSON shape", "YAML"],
)
def test_a_workflow_file_is_refused_or_can_be_read_back_from_the_store(filename, texts):
    for definition in taken(
        lambda text: load_workflow(text.encode(errors="surrogatepass"), filename), texts()
    ):
        assert from_graph(definition.graph_text).digest == definition.digest


def test_a_predicate_is_refused_or_gives_an_answer_or_a_cause():
    for predicate in taken(Predicate, inputs(mutated_tree, WHEN, {"any": [{"path": "l.0", "op": "exists"}]})):
        assert Predicate(predicate.to_wire()).to_wire() == predicate.to_wire()
        for value in map(json.dumps, ODD):
            with suppress(PredicateError):
                assert predicate.holds({"n": value, "l": f"[{value}]"}.get, lambda _: False) in (True, False)


def test_a_cron_expression_is_refused_or_names_a_later_time():
    now = 1_800_000_000
    valid = ("*/5 1-3,7 * jan-mar mon", "0 30 2 L * * 2030-2032", "@daily", "0 0 * * 5#2")
    tables = taken(timetable, inputs(mutated_text, *valid))
    tables += taken(lambda zone: timetable("0 2 * * *", zone), inputs(mutated_text, "America/New_York"))
    assert all((table.next_after(now) or now + 1) > now for table in tables)


def test_a_store_url_is_refused_or_read_and_its_password_is_never_shown():
    def read(url):
        try:
            return "a file" if is_file(url) else parse(url).name
        except StoreError as error:
            assert "hunter2" not in str(error), ascii(url)
            raise

    def mutate(random, url):
        # Without its scheme, its user or its @, a password is no longer one.
        password, rest = url.removeprefix("postgresql://user:").split("@")
        if random.random() < 0.5:
            return f"postgresql://user:{mutated_text(random, 'pw')}{password}@{rest}"
        return f"postgresql://user:{password}@{mutated_text(random, rest)}"

    urls = inputs(mutate, "postgresql://user:hunter2@db:5432,[::1]:1/shop?schema=a&lease=2")
    assert not [name for name in taken(read, urls, StoreError) if "hunter2" in name]


async def test_a_cursor_is_refused_or_gives_a_page(location):
    async with Engine(location) as engine:
        for _ in range(2):
            await engine.submit(Workflow("w").gate("g").step("s", "t"))
        lists = [engine.list_runs, engine.list_jobs, engine.list_gates]
        valid = [(await listing(limit=1)).next_cursor for listing in lists]
        lists += [engine.list_dead_letters, engine.list_schedules]
        pages = refused = 0
        for number, cursor in enumerate(inputs(mutated_text, *valid, "12")):
            try:
                assert len((await lists[number % len(lists)](cursor=cursor)).items) <= 2
                pages += 1
            except InvalidInput:
                refused += 1
    assert pages and refused
