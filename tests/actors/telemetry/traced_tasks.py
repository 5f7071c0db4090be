"""An app whose every process appends its spans to the file that SPANS_FILE names."""

import logging
import os

from callboard import App, Context, Workflow
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

provider = TracerProvider()
exporter = ConsoleSpanExporter(
    out=open(os.environ["SPANS_FILE"], "a"),  # noqa: SIM115
    formatter=lambda span: span.to_json(indent=None) + "\n",
)
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("shop")

app = App()


@app.task
async def follow_up():
    pass


@app.task(retry_delay=0.001)
async def on_loop(ctx: Context):
    if ctx.attempt == 1:
        raise ValueError("not yet")
    with tracer.start_as_current_span("inside on_loop"):
        return await ctx.enqueue(follow_up)


@app.task
def in_thread(ctx: Context):
    with tracer.start_as_current_span("inside in_thread"):
        return ctx.enqueue_blocking(follow_up)


@app.task(executor="process")
def in_process(ctx: Context):
    logging.getLogger("shop").info("in a process\nERROR forged")
    with tracer.start_as_current_span("inside in_process"):
        return ctx.enqueue_blocking(follow_up)


@app.task
async def undo(result):
    pass


everything = (
    Workflow("everything")
    .gate("ask")
    .step("loop", on_loop, after="ask", compensate=undo)
    .step("process", in_process, after="ask")
    .sub_workflow("child", Workflow("inner").step("thread", in_thread), after="ask")
    .gate("last", after=["loop", "process", "child"], timeout=0.001)
)
