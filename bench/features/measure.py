"""One interface on one store: python -m bench.features.measure FACE SCALE SEED FEATURE,... FOLDER [URL]

Starting servers takes longer than most features do, so the features share a process and a store.
"""

import asyncio
import gc
import json
import sys
from pathlib import Path
from typing import Any

from ..measure import SAMPLE_FILE
from ..shapes import trace
from . import workloads
from .faces import open_face
from .table import FACES, FEATURES, GROWTH


async def measure(face_name: str, scale: float, seed: int, names: list[str], store: str) -> list[Any]:
    samples = []
    async with open_face(face_name, store) as face:
        await workloads.order(workloads.Lap(face, 3, seed))
        # Everything is compared with order, so that is measured again at the end.
        for name in [*names, "order"]:
            usual = max(2, round(FEATURES[name].size * FACES[face_name] * scale))
            for size in (usual, usual * GROWTH):
                trace.clear()
                gc.collect()
                lap = workloads.Lap(face, size, seed)
                try:
                    steps = await getattr(workloads, name.replace("-", "_"))(lap)
                except Exception as error:
                    samples.append({"feature": name, "failure": f"at {size:,}, {error!r:.500}"})
                    break
                figures = {"steps": steps, "seconds": lap.seconds, "cpu_seconds": lap.cpu_seconds}
                samples.append({"feature": name, "size": size, **figures})
    return samples


def main(face: str, scale: str, seed: str, names: str, folder: str, postgres_url: str | None = None) -> None:
    store = postgres_url or str(Path(folder, "callboard.db"))
    samples = asyncio.run(measure(face, float(scale), int(seed), names.split(","), store))
    Path(folder, SAMPLE_FILE).write_text(json.dumps(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
