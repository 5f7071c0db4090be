import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest
from callboard.workflow.definition import ancestry
from callboard.workflow.definition.builder import Workflow
from callboard.workflow.definition.canvas import Chain, Chord, Group, Step
from callboard.workflow.definition.task_spec import Parameter, TaskDeclaration
from callboard.workflow.definition.when import at
from callboard.workflow.errors import WorkflowError
from callboard.workflow.size_limits import Limits


def task(name, *parameters, more=False):
    declared = tuple(Parameter(each.lstrip("*"), positional=each[0] != "*") for each in parameters)
    return SimpleNamespace(
        declaration=TaskDeclaration(name, parameters=declared, takes_more_args=more, reads_everything=False),
        payload_check=lambda args: None,
    )


def two():
    return Workflow("w").step("first", "t").step("other", "t")


def edges(workflow):
    steps = workflow.build().steps
    return {step.name: "".join(steps[index].name for index in step.predecessors) for step in steps}


def test_every_option_reaches_its_step():
    child = Workflow("child").step("x", task("inner"), compensate="undo")
    built = (
        Workflow("w", 2, timedelta(hours=1), context={"k": 1}, metadata={"m": 2})
        .step("late", "t", after=["a", "a"], condition="always", on_failure="skip", metadata={"n": 1})
        .step(
            "a", task("a_task", "x", "p"), args=(1,), payload={"p": 1}, queue="io", cache=timedelta(minutes=1)
        )
        .fan_out("each", child, after="a", item_key="file", max_parallel=2, tolerate=1, max_items=9)
        .fan_out("again", "t", after="each")
        .fan_in("sum", "t", after="again")
        .gate("ok", timeout=5, on_timeout="approve", message="Go?")
        .sleep("nap", 0.5)
        .sub_workflow("sub", child.build(), payload={"q": 1})
        .build()
    )
    late, a, each, again, total, gate, nap, sub = built.steps
    assert (built.version, built.timeout, built.context, built.metadata) == (2, 3600, {"k": "1"}, '{"m":2}')
    assert (late.predecessors, late.condition, late.on_failure, late.metadata) == (
        (1,),
        "always",
        "skip",
        '{"n":1}',
    )
    assert (a.task, a.args, a.payload, a.options) == ("a_task", "[1]", '{"p":1}', (("queue", "io"),))
    assert (a.cache, a.cache_ttl, a.successors) == (True, 60, (0, 2))
    assert (each.items_path, each.item_key, each.max_parallel, each.tolerate) == (("a",), "file", 2, 1)
    assert (again.items_from, total.kind, nap.duration) == ("each.results", "fan_in", 0.5)
    assert (gate.duration, gate.on_timeout, gate.message, gate.options) == (5, "approve", "Go?", ())
    assert sub.child is each.child is child.build()
    assert built.order[:2] == (1, 0)
    assert built.can_undo and built.strict_paths
    assert [declared.name for declared in built.declarations] == ["a_task", "inner"]


def test_a_build_is_kept_until_the_workflow_or_a_descendant_changes():
    payload = {"n": 1}
    leaf = Workflow("leaf").step("a", "t", payload=payload)
    top = Workflow("top").sub_workflow("s", Workflow("middle").sub_workflow("s", leaf))
    payload["n"] = 2
    before = top.build()
    assert top.build() is before is before.build()
    leaf.step("b", "t")
    assert (before.size.steps, top.build().size.steps) == (3, 4)
    assert before.digest != top.build().digest
    assert leaf.build().steps[0].payload == '{"n":1}'
    with pytest.raises(dataclasses.FrozenInstanceError):
        before.steps[0].name = "other"


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Workflow(" "), "name must not be blank"),
        (lambda: Workflow("w", 0), "version must be an integer"),
        (lambda: Workflow("w", timeout=0), "timeout must be more than 0"),
        (lambda: Workflow("w", context=[1]), "context must be a JSON object"),
        (lambda: Workflow("w"), "has no steps"),
        (lambda: two().step("", "t"), "name must not be blank"),
        (lambda: two().step("s", None), "'s': it needs a task"),
        (lambda: two().step("s", print), "decorate the function"),
        (lambda: two().step("s", "t", after="frist"), "'s': it depends on 'frist'.*did you mean 'first'"),
        (lambda: two().step("s", "t", after=3), "a step's name or a list"),
        (lambda: two().step("s", "t", after="s"), "cycle: s -> s"),
        (lambda: two().step("s", "t", depends_on="first"), "did you mean 'after'"),
        (lambda: two().step("s", "t", max_retries=-1), "'s': max_retries must be"),
        (lambda: two().step("s", "t", on_failure="halts"), "did you mean 'halt'"),
        (lambda: two().step("s", "t", condition="on_failure"), "follows no step"),
        (lambda: two().step("s", "t", args="abc"), "args must be a list"),
        (lambda: two().step("s", "t", payload={"x": {1}}), "'s': payload cannot be stored as JSON at x"),
        (lambda: two().step("s", "t", cache=0), "more than 0"),
        (lambda: two().step("s", "t", compensate_failed=True), "needs a compensate task"),
        (lambda: two().fan_in("s", "t", after="first"), "must follow exactly one step, a fan-out"),
        (lambda: two().fan_in("s", "t", compensate="undo"), "fan-in takes no compensate; only a plain step"),
        (lambda: two().gate("s", cache=True), "gate takes no cache"),
        (lambda: two().gate("s", on_timeout="approve"), "needs a timeout"),
        (lambda: two().sleep("s", -1), "duration must be from 0"),
        (lambda: two().sleep("s", None), "needs a duration"),
        (lambda: two().fan_out("s", "t"), "follows 0 steps needs a path"),
        (lambda: two().fan_out("s", "t", after="first", max_parallel=0), "max_parallel must be"),
        (lambda: two().fan_out("s", "t", after="first", item_key="_context"), "item_key cannot be"),
        (lambda: two().fan_out("s", "t", after="first", max_items=100_001), r"Limits\(fan_out_items="),
        (lambda: two().fan_out("s", two(), after="first", queue="io"), "of a workflow takes no queue"),
        (lambda: two().fan_out("s", "t", items_from="other.files"), "reads step 'other', which is not an"),
        (lambda: two().step("s", "t", after="first", when=~at("other.x").eq(1)), "`when` reads step 'other'"),
        (lambda: two().step("s", "t", when=at("s").exists()), "`when` reads step 's'"),
        (lambda: two().step("a.b", "t").gate("s", when=at("a.b.c").eq(1)), r"as a list: \['a.b', 'c'\]"),
        (lambda: two().gate("s", when=at("total").gt(Decimal(9))), "'s': when cannot compare with a Decimal"),
        (lambda: two().gate("s", when=~at("total").is_in([Decimal(9)])), "with a Decimal"),
        (lambda: two().gate("s", when={"path": "at", "value": datetime(2026, 1, 1)}), "with a datetime"),
        (lambda: two().gate("s", when=at("age").lt(timedelta(10))), "total_seconds"),
        (lambda: two().fan_out("s", "t", items_from=[1, 2, 3]), "path to an array in the context, not the"),
        (lambda: two().sub_workflow("s", "name"), "needs a workflow"),
        (lambda: two().sub_workflow("s", Workflow("c")), "in the workflow of step 's': .* no steps"),
        (lambda: two().step("s", task("f", "x", "*y"), args=[1, 2]), "takes 1 by position, but is given 2"),
        (lambda: two().fan_out("s", task("f", "x"), after="first", args=[1]), "after the leading value"),
        (lambda: two().step("s", task("f", "other"), after="first"), "parameter named after step 'other'"),
        (lambda: two().step("s", "t", compensate=task("f", "r", "other")), "named after step 'other'"),
        (lambda: two().step("s", task("f", "order_id"), payload={"orderid": 1}), "did you mean 'order_id'"),
        (lambda: two().step("a", task("f")).step("b", task("f", "x")), "two different tasks are named 'f'"),
    ],
)
def test_a_broken_rule_is_named(declare, message):
    with pytest.raises(WorkflowError, match=message):
        declare().build()


def test_a_test_combines_only_with_another():
    with pytest.raises(TypeError, match="combines only with another"):
        at("a").exists() & at("b")


def test_a_parameter_that_the_context_does_not_fill_may_have_any_name():
    workflow = (
        two()
        .step("by_args", task("f", "other", more=True), args=[1, 2])
        .step("by_payload", task("g", "other"), payload={"other": 1})
        .fan_out("by_item", task("g", "other"), after="first")
        .step("order", task("h", "order"))
    )
    assert len(workflow.build().steps) == 6


def test_a_duplicate_raises_as_it_is_added_and_adds_nothing():
    workflow = two()
    with pytest.raises(WorkflowError, match="'first': another step already has this name"):
        workflow.gate("first")
    with pytest.raises(WorkflowError, match="'new': another step"):
        workflow.chain(Step("new", "t"), Step("new", "t"))
    assert workflow.build().digest == two().build().digest


def test_a_cycle_is_shown_without_the_steps_that_hang_from_it():
    workflow = Workflow("w").step("tail", "t", after="a").step("root", "t")
    workflow.step("a", "t", after=["root", "c"]).step("b", "t", after="a").step("c", "t", after="b")
    with pytest.raises(WorkflowError, match=r"cycle: a -> b -> c -> a$"):
        workflow.build()


def test_a_workflow_cannot_contain_itself():
    outer = Workflow("outer")
    outer.sub_workflow("s", Workflow("inner").sub_workflow("t", outer))
    with pytest.raises(WorkflowError, match="'outer' contains itself"):
        outer.build()


def test_limits_count_the_children():
    child = Workflow("c").step("a", "t").step("b", "t", after="a")

    def parent(**limits):
        return (
            Workflow("p", limits=Limits(**limits)).sub_workflow("x", child).sub_workflow("y", child).build()
        )

    assert parent(steps=6, edges=2, nesting=1).size == (6, 2, 1)
    for name, limit in {"steps": 5, "edges": 1, "nesting": 0}.items():
        with pytest.raises(WorkflowError, match=rf"Limits\({name}="):
            parent(**{name: limit})


@pytest.mark.parametrize(("width", "depth", "limit"), [(1, 2000, "nesting"), (2, 30, "steps")])
def test_runaway_nesting_is_refused_before_it_is_written_out(width, depth, limit):
    workflow = two()
    for _ in range(depth):
        child, workflow = workflow, Workflow("w")
        for index in range(width):
            workflow.sub_workflow(f"s{index}", child)
    with pytest.raises(WorkflowError, match=rf"Limits\({limit}=") as refusal:
        workflow.build()
    assert len(str(refusal.value)) < 2000


def test_chains_groups_and_chords_nest():
    a, b, c, d, e, f, g = (Step(name, "t") for name in "abcdefg")
    workflow = Workflow("w").step("r", "t")
    workflow.chain(a, Chord([Chain(b, c), Group(d, Chain(), e)], f), Group(), g, task("h"), after="r")
    assert edges(workflow) == {
        "r": "",
        "a": "r",
        "b": "a",
        "c": "b",
        "d": "a",
        "e": "a",
        "f": "cde",
        "g": "f",
        "h": "g",
    }
    assert [workflow.build().steps[index].name for index in workflow.build().step("f").gathers] == list("cde")
    assert edges(Workflow("w").group([a, b]).chord([], c, after="a")) == {"a": "", "b": "", "c": "a"}
    assert Workflow("w").chord([], c).build().step("c").gathers == ()


def test_a_chain_gives_its_condition_to_its_first_steps_and_the_rest_to_all():
    built = (
        two()
        .chain(
            Group(Step("a", "t"), Step("b", "t", on_failure="halt")),
            Step("c", "t", when=at("y").exists(), after="other"),
            after="first",
            condition="always",
            when=at("x").exists(),
            on_failure="skip",
        )
        .build()
    )
    assert [(step.condition, step.on_failure, list(step.when.paths())) for step in built.steps[2:]] == [
        ("always", "skip", [("x",)]),
        ("always", "halt", [("x",)]),
        ("on_success", "skip", [("x",), ("y",)]),
    ]
    assert built.ancestors("c") == ["first", "other", "a", "b"]


def test_a_tasks_name_stands_for_a_step_of_that_name():
    short = Workflow("w").chain("fetch", Group(["left", "right"])).chord("part", "merge", after="fetch")
    spelt_out = (
        Workflow("w")
        .chain(Step("fetch", "fetch"), Group(Step("left", "left"), Step("right", "right")))
        .chord([Step("part", "part")], Step("merge", "merge"), after="fetch")
    )
    assert short.to_json() == spelt_out.to_json()


def test_shorthand_that_is_wrong_says_why():
    with pytest.raises(WorkflowError, match=r"a member must be a task, .* decorate the function"):
        two().chain(two)
    with pytest.raises(WorkflowError, match="callback must be one step"):
        two().chord([], Group())
    with pytest.raises(WorkflowError, match="did you mean 'after'"):
        two().group(afer="first")


def test_depth_needs_no_recursion():
    size = 5000
    chain = Chain()
    for index in range(size):
        chain = Chain(chain, Step(f"s{index}", "t", when=at(f"s{index // 2}").exists() if index else None))
    built = Workflow("w").chain(chain).build()
    assert len(built.levels()) == len(built.critical_path().steps) == len(built.descendants("s0")) + 1 == size
    assert built.ancestor_test(size - 1)("s0")


@pytest.mark.parametrize("seed", range(10))
def test_ancestry_agrees_with_a_naive_reading(seed, monkeypatch):
    monkeypatch.setattr(ancestry, "_CANDIDATES_PER_PASS", 7)
    rng = random.Random(seed)
    after, above = {}, {}
    for name in map(str, range(30)):
        after[name] = rng.sample(list(after), min(len(after), rng.randrange(3)))
        above[name] = {*after[name]}.union(*(above[before] for before in after[name]))
    workflow = Workflow("w")
    for name in rng.sample(list(after), 30):
        workflow.step(name, "t", after=after[name])
    built = workflow.build()
    pairs = {
        (one.index, other.index): one.name in above[other.name]
        for one in built.steps
        for other in built.steps
    }
    assert ancestry.not_ancestors(built, pairs) == {pair for pair, is_above in pairs.items() if not is_above}
    with ThreadPoolExecutor(4) as threads:
        for step in built.steps:
            names = [*rng.sample(list(after), 30), "unknown"]
            answers = threads.map(built.ancestor_test(step.index), names)
            found = {name for name, answer in zip(names, answers, strict=True) if answer}
            assert found == set(built.ancestors(step.name)) == above[step.name]
