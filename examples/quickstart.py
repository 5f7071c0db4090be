"""Two steps, the second of which takes the first one's result: python examples/quickstart.py"""

import asyncio

from callboard import App, Engine, Workflow

app = App()


@app.task
async def fetch_prices(basket: list[str]) -> list[int]:
    return [{"kettle": 45, "mug": 15}[item] for item in basket]


@app.task(max_retries=5)
def add_up(prices: list[int]) -> int:
    return sum(prices)


checkout = Workflow("checkout").step("prices", fetch_prices).step("total", add_up, after="prices")


async def main() -> None:
    async with Engine("quickstart.db", app) as engine:
        run = await engine.submit(checkout, {"basket": ["kettle", "mug"]})
        done = await run.wait(timeout=30)
        print(done.state, done.context["total"])


if __name__ == "__main__":
    asyncio.run(main())
