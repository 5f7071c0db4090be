import io
import json
import logging

import pytest
from callboard import App, Engine, Workflow
from callboard.logs import ContextFilter, JsonFormatter, TextFormatter

FORGERY = "x\n2030-01-01 ERROR shop: forged\r\x1b[2J\u2028\u202e"
log = logging.getLogger("shop")
app = App()


@app.task(max_retries=0)
def pay():
    log.warning("Paying %s", FORGERY, extra={"amount": 2**64, "rate": float("nan"), "level": "mine"})
    raise ValueError(FORGERY)


@pytest.fixture
def written():
    handler = logging.StreamHandler(io.StringIO())
    logging.getLogger().addHandler(handler)

    async def run(formatter, *filters):
        handler.setFormatter(formatter)
        handler.filters = list(filters)
        async with Engine(":memory:", app) as engine:
            view = await (await engine.submit(Workflow("w").step("charge", pay))).wait()
        log.warning("Outside", exc_info=ValueError(FORGERY))
        return view, handler.stream.getvalue()

    yield run
    logging.getLogger().removeHandler(handler)


async def test_json_names_the_attempt_on_users_records_and_the_engines(written):
    run, text = await written(JsonFormatter())
    users, engines, ending, outside = map(json.loads, text.splitlines())
    place = {"run": run.id, "step": "charge", "job": run.steps["charge"].job_id, "attempt": 1, "task": "pay"}
    assert users.items() >= place.items() <= engines.items()
    assert (users["message"], users["level"]) == (f"Paying {FORGERY}", "WARNING")
    assert (users["amount"], users["rate"], engines["logger"]) == (2**64, "nan", "callboard.worker")
    assert (ending["logger"], ending["run"]) == ("callboard.runs", run.id)
    assert ("run" in outside, outside["exception"]) == (False, f"ValueError: {FORGERY}")


async def test_users_text_cannot_start_a_line(written):
    run, text = await written(TextFormatter())
    starts = [line for line in text.splitlines() if not line.startswith("  | ")]
    assert (len(starts), text.replace("\n", "").isprintable(), "  |   | " in text) == (4, True, False)
    assert (
        f"shop [run={run.id} step=charge job={run.steps['charge'].job_id} attempt=1]: Paying x" in starts[0]
    )
    assert starts[3].endswith("WARNING shop: Outside")


async def test_the_filter_serves_any_formatter(written):
    _, text = await written(logging.Formatter("<%(step)s %(attempt)s>"), ContextFilter())
    assert text.split("\n")[:3] == ["<charge 1>", "<charge 1>", "<None None>"]
