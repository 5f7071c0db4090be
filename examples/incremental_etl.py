"""Totals the `amount` column of a folder's CSV files. Run again, it parses only the files that changed.

python examples/incremental_etl.py FOLDER
"""

import csv
import hashlib
import io
import sys
from decimal import Decimal, InvalidOperation
from pathlib import Path

from callboard import App, NonRetryable, Workflow
from callboard.blocking import Engine
from pydantic import BaseModel

app = App()


class File(BaseModel):
    path: str
    digest: str
    """Part of the item, and so of the cache key: new content is a miss."""


@app.task
def list_files(folder: str) -> list[File]:
    if not Path(folder).is_dir():
        raise NonRetryable(f"{folder} is not a folder")
    paths = sorted(path for path in Path(folder).iterdir() if path.suffix.lower() == ".csv")
    return [File(path=str(path), digest=hashlib.sha256(path.read_bytes()).hexdigest()) for path in paths]


@app.task
def total_file(file: File) -> Decimal:
    path = Path(file.path)
    print(f"Parsing {path.name}\n", end="")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != file.digest:
        raise NonRetryable(f"{path.name} changed while the run was under way")
    try:
        rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline=""), strict=True))
        if any(None in row for row in rows):  # An unquoted 1,500 would count as 1.
            raise NonRetryable(f"{path.name} has a row with more fields than its header")
        return sum((Decimal(row["amount"]) for row in rows), Decimal(0))
    except (KeyError, TypeError, InvalidOperation, UnicodeDecodeError, csv.Error):
        raise NonRetryable(f"{path.name} must be UTF-8, with a number under `amount` in each row") from None


@app.task
def grand_total(children: list[dict]) -> Decimal:
    return sum((Decimal(child["total"]) for child in children), Decimal(0))


# Only a plain step can be cached, so each file gets a child workflow with one.
one_file = Workflow("one_file").step("total", total_file, cache=True)

etl = (
    Workflow("etl")
    .step("files", list_files)
    .fan_out("each", one_file, after="files", item_key="file", max_parallel=8)
    .fan_in("total", grand_total, after="each")
)

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with Engine("etl.db", app) as engine:
        done = engine.submit(etl, {"folder": str(Path(sys.argv[1]).resolve())}).wait()
    if done.state != "completed":
        sys.exit(done.error)
    print("Total:", done.context["total"])
