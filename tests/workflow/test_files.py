import json

import pytest
from callboard.workflow.definition.builder import Workflow
from callboard.workflow.errors import WorkflowError
from callboard.workflow.files import load_workflow
from callboard.workflow.formats.parse import from_wire
from callboard.workflow.size_limits import Limits

WIRE = {
    "name": "café",
    "steps": [
        {"name": "a", "task_name": "t", "payload": {"note": "one\ntwo 🙂\n"}},
        {"name": "b", "task_name": "t", "depends_on": ["a"]},
    ],
}
JSON = json.dumps(WIRE, indent=2, ensure_ascii=False)
YAML = """\
# A comment
name: café
steps:
  - name: a
    task_name: t
    payload:
      note: |
        one
        two 🙂
  - {name: b, task_name: t, depends_on: a}
"""


def with_payload(payload):
    return f"name: w\nsteps:\n  - name: s\n    task_name: t\n    payload: {payload}\n"


def load(text):
    return load_workflow(text.encode(), "w.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "filename"),
    [
        (JSON, "W.JSON"),
        (JSON, "-"),
        (json.dumps(WIRE), "w.yml"),
        (YAML, "w.txt"),
        (f"---\n{YAML}---\n", "w.yaml"),
    ],
    ids=range(5),
)
def test_a_file_reads_the_same_however_it_was_saved(text, filename, newline, encoding):
    content = text.replace("\n", newline).encode(encoding)
    assert load_workflow(content, filename).digest == from_wire(WIRE).digest


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (
            "{a: 2026-01-02, b: 2026-01-02T03:04:05Z, c: 12:30}",
            {"a": "2026-01-02", "b": "2026-01-02T03:04:05Z", "c": "12:30"},
        ),
        ("{a: NO, on: yes, b: True, c: ~}", {"a": "NO", "on": "yes", "b": True, "c": None}),
        (
            "{a: '012', b: !!str 5, c: 1.2.3, d: -0.5, e: 1e3}",
            {"a": "012", "b": "5", "c": "1.2.3", "d": -0.5, "e": 1000.0},
        ),
        ("{012: a, 1.10: b, true: c, name: 7}", {"012": "a", "1.10": "b", "true": "c", "name": 7}),
        ("{a: &x {k: 1, j: 1}, b: {k: 2, <<: [*x, {j: 3}]}}", {"a": {"k": 1, "j": 1}, "b": {"k": 2, "j": 1}}),
    ],
)
def test_yaml_values_are_what_was_written(written, meant):
    assert load(with_payload(written)).steps[0].payload == json.dumps(meant, separators=(",", ":"))


def test_a_name_that_looks_like_a_number_is_its_text():
    built = load(
        "name: 2026-01-02\nversion: 2\nsteps:\n"
        "- {name: &n 1.10, task_name: 012}\n- {name: 1.1, task_name: t, depends_on: [*n]}"
    )
    assert (built.name, built.version, built.steps[0].task) == ("2026-01-02", 2, "012")
    assert built.ancestors("1.1") == ["1.10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *[
            (with_payload(f"{{a: {odd}}}"), "line 5, column 18: .* number or text")
            for odd in ("012", "+31", "0x1F", "1_000", ".nan")
        ],
        (with_payload("{a: 12e4567}"), "line 5.*outside the range"),
        (with_payload("{a: 99999999999999999999}"), "line 5.*64 bits"),
        (with_payload("{a:1}"), "line 5.*'a:1' has no value"),
        (with_payload("{a: 1,000}"), "line 5.*'000' has no value"),
        (with_payload("{1: a, '1': b}"), "line 5.*'1' appears twice"),
        (with_payload("{[a]: 1}"), "line 5.*a key must be text"),
        (with_payload("{a: !!binary aGk=}"), "line 5.*'!!binary' has no meaning"),
        (with_payload("&p {a: *p}"), r"line 5.*\*p names no anchor"),
        (with_payload("{<<: 1}"), "line 5.*<< takes a mapping"),
        (with_payload("{a: 'x\x85y'}"), r"line 5: write the character '\\x85'"),
        (with_payload("{a: \x01}"), "line 5: YAML does not allow"),
        (with_payload("{a: 'open}"), "from line 5"),
        (with_payload('{a: "\\UFFFFFFFF"}'), "not valid YAML"),
        pytest.param(with_payload("[" * 300), r"line 5.*Limits\(value_depth=", id="deep"),
        (with_payload("{}") + "name: again\n", "line 6.*'name' appears twice"),
        (with_payload("{}") + "---\nname: other\n", "line 7.*a second document"),
        ("name: w\nsteps:\n\t- name: s\n", "line 3.*found a tab"),
        ("name:\xa0w\nsteps: []\n", "line 1.*no-break space"),
        ("name:\xa0w\n# note\nsteps: []\n", "line 1.*no-break space"),
        (with_payload("\n      a:\n      \xa0\xa0b: 1"), "line 7.*no-break space"),
        ("name: true\n", "line 1.*quote it"),
        ("%YAML 1.1\n---\nname: w\n", "only YAML 1.2"),
        ("%YAML 1.9\n---\nname: w\n", "YAML 1.2"),
        ("# nothing\n", "the file is empty"),
        ("just words", "must be an object"),
    ],
)
def test_ambiguous_yaml_is_refused_with_its_line(text, message):
    with pytest.raises(WorkflowError, match=rf"^w\.yaml: .*{message}"):
        load(text)


def test_an_alias_bomb_is_refused_without_being_expanded():
    levels = [f"  l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 30)]
    with pytest.raises(WorkflowError, match=r"aliases expanded.*Limits\(request_bytes="):
        load("\n".join(["name: w", "context:", "  l0: &l0 []", *levels]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b'{\n"name": "caf\xe9"}', "line 2 is not valid UTF-8"),
        (b'{"name": "w",\n"name": "x"}', "line 2, column 1: the key 'name' appears twice"),
        (b'{"name": "w",\n}', "not valid JSON at line"),
        (b" " * 101, r"Limits\(request_bytes="),
    ],
)
def test_a_bad_json_file_is_refused_with_the_cause(content, message):
    with pytest.raises(WorkflowError, match=rf"^w\.json: .*{message}"):
        load_workflow(content, "w.json", Limits(request_bytes=100))


def test_a_whole_number_may_be_written_with_a_fraction():
    def workflow(n):
        fan_out = {"path": "l", "max_items": n, "max_parallel": n, "tolerate": n}
        step = {
            "name": "s",
            "task_name": "t",
            "config": {"max_retries": n, "priority": n},
            "fan_out": fan_out,
        }
        return json.dumps({"name": "w", "version": n, "steps": [step]}).encode()

    for filename in ("w.json", "w.yaml"):
        assert (
            load_workflow(workflow(4.0), filename).to_json() == load_workflow(workflow(4), filename).to_json()
        )
        for wrong in (4.5, "4", True, 1e300):
            with pytest.raises(WorkflowError, match="must be an integer"):
                load_workflow(workflow(wrong), filename)


def test_keys_that_start_with_x_hold_anchors_which_are_read_where_they_are_used():
    text = """\
x-defaults: &defaults {task_name: t, config: {max_retries: 5}}
x-data: &data {name: 1.10, message: true}
x-first: &first [1.10]
x-unused: 012
name: w
steps:
  - {<<: *defaults, name: 1.10, payload: *data}
  - {<<: *defaults, name: b, depends_on: *first, args: *first}
"""
    common = {"task_name": "t", "config": {"max_retries": 5}}
    steps = [
        {**common, "name": "1.10", "payload": {"name": 1.1, "message": True}},
        {**common, "name": "b", "depends_on": ["1.10"], "args": [1.1]},
    ]
    plain = from_wire({"name": "w", "steps": steps})
    assert (
        load(text).to_json()
        == from_wire({"x-note": 1, "name": "w", "steps": steps}).to_json()
        == plain.to_json()
    )
    with pytest.raises(WorkflowError, match="unknown key 'x-note'"):
        from_wire({"name": "w", "steps": [{**steps[0], "x-note": 1}]})


def test_aliases_cannot_nest_without_bound():
    chain = "".join(f"x-{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1100))
    with pytest.raises(WorkflowError, match="nested too deeply"):
        load(f"x-0: &a0 []\n{chain}{with_payload('{a: *a1100}')}")


def test_yaml_reads_tagged_objects_as_json_does():
    values = {"key": b"\xff", "own": {"$callboard": "bytes"}}
    built = Workflow("w", context=values).step("s", "t", payload=values).build()
    assert load(built.to_json()).stored_text() == built.stored_text()
    with pytest.raises(WorkflowError, match=r"w\.yaml: the file cannot be read: .* is not a tag"):
        load(with_payload("{key: {$callboard: bytes}}"))
