"""Summarises documents through a service that takes 10 calls a second, and 2 at once for each customer.

One document is empty, so the log shows its failure, which the run tolerates.

python examples/document_pipeline.py
"""

import asyncio

from callboard import App, Context, Engine, NonRetryable, Retry, Workflow
from pydantic import BaseModel

app = App()

service_rate = app.limit("summary-service", rate=(10, 1))
fair_share = app.limit("per-customer", concurrent=2, key="customer")


class Document(BaseModel):
    id: int
    text: str


@app.task
async def fetch_documents(count: int) -> list[Document]:
    texts = {number: f"Report {number} is in. It has many pages." for number in range(count)}
    return [Document(id=number, text="" if number == 7 else text) for number, text in texts.items()]


@app.task(limits=[service_rate, fair_share])
async def summarise(document: Document, customer: str, ctx: Context) -> str:
    if not document.text:
        raise NonRetryable(f"document {document.id} of {customer} is empty")
    if document.id == 3 and ctx.attempt == 1:
        # As after an HTTP 429: come back when the service says to, and spend no retry.
        raise Retry("the service is busy", after=0.2, count=False)
    return document.text.partition(".")[0]


@app.task
async def build_index(summaries: list[str | None]) -> list[str]:
    return [summary for summary in summaries if summary is not None]


pipeline = (
    Workflow("documents")
    .step("fetch", fetch_documents)
    .fan_out("summaries", summarise, after="fetch", tolerate=2)
    .fan_in("index", build_index, after="summaries")
)


async def main() -> None:
    async with Engine("documents.db", app) as engine:
        run = await engine.submit(pipeline, {"customer": "customer-1", "count": 12})
        done = await run.wait(timeout=60)
    indexed, failed = len(done.context["index"]), len(done.context["summaries"]["errors"])
    print(f"{done.state}: {indexed} indexed, {failed} failed")


if __name__ == "__main__":
    asyncio.run(main())
