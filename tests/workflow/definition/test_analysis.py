import re
from datetime import timedelta

import pytest
from callboard.workflow.definition.builder import Workflow
from callboard.workflow.errors import InvalidInput, NotFound
from callboard.workflow.state.states import StepState

GRAPH = (
    Workflow("w")
    .step("ship", "t", after=["validate", "charge", "fraud"])
    .step("validate", "t")
    .step("charge", "t", after="validate")
    .step("fraud", "t", after="validate")
    .step("audit", "t")
    .build()
)
AWKWARD = [
    "a b",
    "a-b",
    "a_b",
    "a_b_1",
    "end",
    "1",
    "n1",
    "é",
    "ü",
    'x"] --> y["',
    "<b>&amp;#35;",
    "a\nb",
    "\\N\\",
]


def named(names):
    workflow = Workflow('the "name"\\')
    for index, name in enumerate(names):
        workflow.step(name, "t", after=names[:index][-1:])
    return workflow.build()


def test_the_shape_of_a_graph():
    assert (GRAPH.roots(), GRAPH.leaves()) == (["validate", "audit"], ["ship", "audit"])
    assert GRAPH.ancestors("ship") == ["validate", "charge", "fraud"]
    assert GRAPH.descendants("validate") == ["ship", "charge", "fraud"]
    assert GRAPH.topological_order() == ["validate", "charge", "fraud", "ship", "audit"]
    assert GRAPH.levels() == GRAPH.execution_plan() == [["validate", "audit"], ["charge", "fraud"], ["ship"]]
    assert GRAPH.execution_plan(1) == [["validate"], ["audit"], ["charge"], ["fraud"], ["ship"]]
    assert GRAPH.stats() == (5, 5, 3, 2, 0.5)
    assert named(["a"]).stats() == (1, 0, 1, 1, 0)


def test_the_critical_path_follows_the_costs():
    assert GRAPH.critical_path() == (["validate", "charge", "ship"], 3)
    costs = {"validate": 1, "charge": 2, "fraud": timedelta(seconds=3)}
    assert GRAPH.bottleneck(costs) == ("fraud", 3, 0.75, (["validate", "fraud", "ship"], 4))
    assert GRAPH.critical_path({**costs, "audit": 4.5}) == (["audit"], 4.5)
    assert GRAPH.bottleneck({}).share == 0


def test_a_wrong_name_or_number_is_refused():
    for ask in (
        GRAPH.ancestors,
        lambda name: GRAPH.critical_path({name: 1}),
        lambda name: GRAPH.dot({name: "ready"}),
    ):
        with pytest.raises(NotFound, match="did you mean 'charge'"):
            ask("chrage")
    with pytest.raises(InvalidInput, match="the cost of 'ship'"):
        GRAPH.critical_path({"ship": float("nan")})
    with pytest.raises(InvalidInput, match="max_workers"):
        GRAPH.execution_plan(0)
    with pytest.raises(InvalidInput, match="the state of 'ship'"):
        GRAPH.mermaid({"ship": "x; click ship"})


def test_mermaid_has_queueflows_format_for_plain_names():
    workflow = Workflow("w").step("get_files", "t").fan_out("2nd pass", "t", after="get_files")
    workflow.sub_workflow("wrap-up", named(["x"]), after=["2nd pass", "get_files"])
    assert workflow.build().mermaid() == (
        "graph TD\n"
        '    get_files["get_files"]\n'
        '    n2nd_pass{{"2nd pass"}}\n'
        '    wrap_up[["wrap-up"]]\n'
        "    get_files --> n2nd_pass\n"
        "    n2nd_pass --> wrap_up\n"
        "    get_files --> wrap_up\n"
    )


def test_mermaid_keeps_awkward_names_apart_and_as_text():
    nodes = re.findall(r'^    (\w+)\["((?:[\w -]|#\d+;)+)"\]$', named(AWKWARD).mermaid(), re.MULTILINE)
    assert [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) for _, label in nodes] == AWKWARD
    assert len({node for node, _ in nodes} - {"end"}) == len(AWKWARD)


def test_dot_keeps_awkward_names_as_text():
    lines = named(['a"b\\', "x\n&lt;\r"]).dot().splitlines()
    assert lines == [
        r'digraph "the \"name\"\\" {',
        r'    n0 [label="a\"b\\", shape=box];',
        r'    n1 [label="x\n&amp;lt;\\r", shape=box];',
        "    n0 -> n1;",
        "}",
    ]


def test_dot_writes_unprintable_characters_as_entities():
    assert 'label="a&#160;b&#8238;"' in named(["a\xa0b\u202e"]).dot()


def test_every_state_has_a_colour_of_its_own():
    states = {f"s_{state}": state for state in StepState}
    definition = named(list(states))
    for diagram in (definition.mermaid(states), definition.dot(states)):
        assert len(set(re.findall(r'fill(?::|color=")(#\w{6})', diagram))) == len(StepState)
    assert "    class s_failed failed\n" in definition.mermaid(states)
