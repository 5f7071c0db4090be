import json
import runpy
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from callboard import Engine, Workflow
from callboard.testing import TestEngine

from tests.api.cli.command import callboard

EXAMPLES = Path(__file__).parent.parent / "examples"
ALL_DONE = dict.fromkeys(("validate", "charge", "fraud", "reserve", "confirm", "ship"), "completed")
HALTED = {"fraud": "failed", **dict.fromkeys(("reserve", "confirm", "ship"), "cancelled")}
POLICIES = pytest.mark.parametrize(
    ("fail", "state", "steps"),
    [
        ("", "completed", {}),
        ("fraud", "failed", HALTED),
        ("confirm", "completed_with_failures", {"confirm": "skipped"}),
        ("ship", "completed_with_failures", {"ship": "failed"}),
    ],
)


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def script(name, *arguments, cwd):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def check_steps(found, fail, differing):
    # The charge runs beside the fraud check, so a halt may or may not catch it.
    if fail == "fraud" and found["charge"] == "cancelled":
        differing = differing | {"charge": "cancelled"}
    assert found == ALL_DONE | differing


@POLICIES
async def test_the_order_follows_each_policy_in_an_engine(tmp_path, fail, state, steps):
    order = Workflow.from_json((EXAMPLES / "order.json").read_text())
    async with Engine(tmp_path / "shop.db", load("order_app")["app"]) as engine:
        done = await (await engine.submit(order, {"fail": fail})).wait(30)
    assert done.state == state
    check_steps({name: step.state for name, step in done.steps.items()}, fail, steps)
    assert done.context["validate"]["total"] == "59.90"
    if fail:
        assert "NonRetryable" in done.steps[fail].error and fail not in done.context


@POLICIES
def test_the_order_follows_each_policy_on_the_command_line(fail, state, steps):
    context = json.dumps({"fail": fail})
    result = callboard(
        "run", "order.json", "--app", "order_app:app", "--context", context, "--json", cwd=EXAMPLES
    )
    done = json.loads(result.stdout)
    assert (result.returncode, done["state"]) == (1 if fail else 0, state)
    check_steps({name: step["state"] for name, step in done["steps"].items()}, fail, steps)


def test_quickstart(tmp_path):
    assert script("quickstart", cwd=tmp_path) == ["completed 60"]


def test_the_saga_undoes_the_refused_order_and_no_other(tmp_path):
    assert script("order_saga", cwd=tmp_path) == [
        *("mug: completed", "sofa: completed", "piano: compensated"),
        *("Reserved: mug, sofa", "Paid: 1815"),
    ]


async def test_the_saga_undoes_an_order_that_nobody_reviews():
    saga = load("order_saga")
    async with TestEngine(saga["app"]) as engine:
        run = await engine.submit(saga["order"], {"item": "piano", "total": 9000})
        await engine.restart()
        await engine.advance(timedelta(days=3))
        assert (await run.get()).state == "compensated"
        assert [call.task for call in engine.calls][-2:] == ["refund", "release_stock"]


def test_the_etl_parses_only_what_changed(tmp_path):
    for name, amount in [("b", "1.10"), ("c", "2.20"), ("d", "4")]:
        (tmp_path / f"{name}.csv").write_text(f"item,amount\nmug,{amount}\n")

    def etl():
        return sorted(script("incremental_etl", ".", cwd=tmp_path))

    assert etl() == ["Parsing b.csv", "Parsing c.csv", "Parsing d.csv", "Total: 7.30"]
    (tmp_path / "a.csv").write_text("amount\n10\n")
    (tmp_path / "c.csv").write_text("item,amount\nmug,3.20\n")
    assert etl() == ["Parsing a.csv", "Parsing c.csv", "Total: 18.30"]


@pytest.mark.parametrize(
    ("content", "total", "error"),
    [
        ('\ufeffamount,item\r\n1.5,"two\r\nlines"\r\n\r\n2,a\u2028b\r\n', "3.5", ""),
        ("item,amount\nsofa,1,500\n", None, "SALES.CSV has a row with more fields than its header"),
        ('amount,item\n1,"mug\n2,kettle\n', None, "SALES.CSV must be UTF-8, with a number"),
    ],
    ids=["from a spreadsheet", "thousands separator", "unclosed quote"],
)
async def test_the_etl_gives_the_right_total_or_none(tmp_path, content, total, error):
    (tmp_path / "SALES.CSV").write_bytes(content.encode())
    example = load("incremental_etl")
    async with TestEngine(example["app"]) as engine:
        done = await engine.finish(await engine.submit(example["etl"], {"folder": str(tmp_path)}))
    assert done.context.get("total") == total
    assert error in (done.error or "")


def test_the_document_pipeline_tolerates_a_bad_document(tmp_path):
    assert script("document_pipeline", cwd=tmp_path) == ["completed: 11 indexed, 1 failed"]


async def test_the_document_pipeline_keeps_to_its_rate():
    example = load("document_pipeline")
    async with TestEngine(example["app"]) as engine:
        await engine.submit(example["pipeline"], {"customer": "c", "count": 35})
        started = []
        for seconds in (0.9, 1, 1, 1):
            await engine.advance(seconds)
            started.append(len(engine.calls_to("summarise")))
    assert started == [10, 20, 30, 36]
