"""Workers of two releases at once."""

import pytest
from callboard import App, Workflow
from callboard.actors.contract.requests import WorkerProfile
from callboard.workflow.state.outcome import Outcome


def worker(version):
    app = App()
    app.task(name="price", version=version)(lambda: None)
    return WorkerProfile(f"release-{version}", None, (app.tasks["price"].declaration,))


@pytest.mark.parametrize(("queued_under", "run_by"), [(1, 2), (2, 1)])
@pytest.mark.parametrize("compensate", [None, "undo"])
async def test_a_result_is_cached_under_the_version_that_gave_it(rig, queued_under, run_by, compensate):
    workflow = Workflow("w").step("a", "price", cache=True, compensate=compensate).gate("go", after="a")
    engine = await rig.start()
    await rig.work.attach(worker(queued_under))
    run = await engine.submit(workflow)
    await rig.settle()
    (delivery,) = await rig.work.claim(worker(run_by), 1, 30, 0)
    await rig.work.report([Outcome(delivery.job_id, delivery.token, "completed", str(run_by))])
    engine = await rig.start()
    await engine.run(run.id).approve("go")

    for version, state in ((queued_under, "ready"), (run_by, "cache_hit")):
        await rig.work.attach(worker(version))
        run = await engine.submit(workflow)
        await rig.settle()
        assert (await run.get()).steps["a"].state == state
