"""The app behind the server that the operators' commands are tested against."""

from pathlib import Path

from callboard import App, NonRetryable

app = App()


@app.task
async def echo(value=None):
    return value


@app.task(max_retries=0)
async def fails_until(marker: str):
    if not Path(marker).exists():
        raise ConnectionError("the bank is down")


@app.task
async def refuse(text: str):
    raise NonRetryable(text)
