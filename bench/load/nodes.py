"""The processes of a case, and what Linux knows of them."""

import asyncio
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..shapes import WrongOutcome


@dataclass
class Node:
    process: asyncio.subprocess.Process
    ready_line: str

    @classmethod
    async def start(cls, *arguments: str, ready: str, **variables: str) -> "Node":
        """Runs `python -m ARGUMENTS`, and returns once it prints a line that starts with `ready`."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", *arguments),
            env=os.environ | variables,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        async for line in process.stdout:
            if line.decode().startswith(ready):
                return cls(process, line.decode())
        raise WrongOutcome(f"{' '.join(arguments[:2])} did not start")

    @property
    def url(self) -> str:
        return self.ready_line.split()[-1]

    async def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()
        while self.process.returncode is None:  # `wait()` would also wait for children that share its pipes
            await asyncio.sleep(0.005)

    def peak_mb(self) -> float:
        """With its children."""
        return _peak_kib(self.process.pid) * 1024 / 1e6

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        user, system = fields[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _peak_kib(pid: int | str) -> int:
    total = 0
    with suppress(FileNotFoundError, ProcessLookupError, IndexError):  # a child or a thread has just ended
        total += int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(map(_peak_kib, children.read_text().split()))
    return total
