"""The mistakes that come first, in a function's arguments, and a gather too wide for one turn."""

import asyncio
import threading
from uuid import UUID, uuid4

import pytest
from callboard import App, Context, Flow, InvalidInput
from callboard.testing import TestEngine
from pydantic import BaseModel, Field

app = App()


@app.task
async def greet(name: str, times: int = 1, extra=None) -> str:
    return name * times


@app.workflow
async def unstorable(flow: Flow) -> str:
    return await flow.run(greet.bind("a", extra=threading.Lock()))


@app.workflow
async def unawaited(flow: Flow) -> None:
    call = flow.run(greet.bind("a"))
    call.close()
    return call


@app.workflow
async def wide(flow: Flow) -> list[int]:
    async def same(number: int) -> int:
        return number

    return await asyncio.gather(*(flow.step("same", same, number) for number in range(4500)))


async def error_of(call):
    async with TestEngine(app) as engine:
        return (await engine.finish(await engine.submit(call))).error


async def test_an_unstorable_argument_names_its_line_and_the_cure():
    line = unstorable.function.__code__.co_firstlineno + 2
    assert await error_of(unstorable.bind()) == (
        f"EncodingError: {__file__}:{line}: task 'greet': argument 'extra' cannot be stored as JSON: "
        "a value of type lock has no JSON form. Pass an id in its place, or give its type a codec"
    )


async def test_a_missing_await_is_named():
    error = await error_of(unawaited.bind())
    assert error.startswith("EncodingError: the result of workflow 'unawaited'")
    assert error.endswith("An `await` is missing")


@pytest.mark.parametrize("arguments", [("\ud800", 1), ("a", 2**70), ("a", True), (1, 1)])
def test_bind_checks_a_scalar_as_strictly_the_second_time(arguments):
    greet.bind("a", 1)
    with pytest.raises(InvalidInput):
        greet.bind(*arguments)


async def test_a_wide_gather_starts_its_calls_in_order():
    async with TestEngine(app) as engine:
        run = await engine.submit(wide.bind())
        assert await run.result() == list(range(4500))
        assert [call.result for call in (await run.calls(limit=1000)).items] == list(range(1000))


@pytest.mark.anyio
@pytest.mark.parametrize("can_be_pickled", [True, False])
async def test_each_attempt_gets_the_arguments_as_they_were_at_the_call(app, result_of, can_be_pickled):
    class Local(list):
        pass

    def answer(messages, ctx: Context):
        messages.append("answer")
        if ctx.attempt == 1:
            raise ConnectionError
        return list(messages)

    @app.workflow
    async def chat(flow: Flow):
        messages = (list if can_be_pickled else Local)(["question"])
        asked = flow.step("answer", answer, messages)
        messages.append("later")
        return await asked, list(messages)

    assert await result_of(chat.bind()) == [["question", "answer"], ["question", "later"]]


@pytest.mark.anyio
async def test_a_class_as_a_step_gives_one_of_its_own(app, result_of):
    class Order(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    @app.workflow
    async def shop(flow: Flow):
        return (await flow.step("order", Order)).id.version

    assert await result_of(shop.bind()) == 4
