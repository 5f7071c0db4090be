"""Three `callboard serve` nodes on PostgreSQL, partitioned and made to vanish: python -m bench.partitions

Each node has a network and a process table of its own, as a machine would, and the default settings. The
database and the callers are in a fourth network, which routes between them and leads nowhere else. It fails
if an acknowledged run is lost, or if work stops for more than 10 s. It needs Linux, iproute2 and nftables.
"""

import argparse
import asyncio
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from callboard import App, Client, Context, NotFound, Unavailable, Workflow

from bench.tables import Table, show
from tests.postgres import Postgres

DATABASE, CALLERS = "192.0.2.1", "192.0.2.2"
KEY = "key-of-the-benchmark"
RUNS_A_SECOND = 20
FAULT_SECONDS = 15
"""Longer than `LONGEST_PAUSE`, so that work which waits for the fault to heal is a failure."""
LONGEST_PAUSE = 10
PATIENCE = 60
APART = ("--net", "--pid", "--fork", "--kill-child", "--mount-proc")

app = App()


def note(ctx: Context) -> None:
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(f"{ctx.run_id} {ctx.step}\n")


@app.task
async def on_the_loop(ctx: Context) -> None:
    note(ctx)
    await asyncio.sleep(0.2)


@app.task
def in_a_thread(ctx: Context) -> None:
    note(ctx)
    time.sleep(0.2)


WORKFLOW = (
    Workflow("w").step("a", on_the_loop).step("b", in_a_thread, after="a").step("c", on_the_loop, after="b")
)


def run(*command: object, script: str = "") -> None:
    subprocess.run([str(part) for part in command], input=script, text=True, check=True)


class Node:
    def __init__(self, number: int, url: str, ledger: Path) -> None:
        self.address = f"192.0.2.{10 + number}"
        serve = [sys.executable, "-m", "callboard", "serve", "--db", url, "--app", "bench.partitions:app"]
        serve += ["--host", self.address, "--api-keys", KEY]
        with ledger.with_name(f"node{number}.log").open("w") as log:
            self.process = subprocess.Popen(
                ["unshare", *APART, "sh", "-c", 'echo; read wired; exec "$@" >&2', "sh", *serve],
                env={**os.environ, "LEDGER": str(ledger)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        assert self.process.stdout and self.process.stdin
        self.process.stdout.readline()
        self._inside = ("nsenter", "--target", self.process.pid, "--net")
        outside = f"""link add node{number} type veth peer name eth0 netns {self.process.pid}
            link set node{number} up
            route add {self.address} dev node{number} src {CALLERS}"""
        inside = f"""link set lo up
            address add {self.address} dev eth0
            link set eth0 up
            route add default via {CALLERS} dev eth0 onlink"""
        run("ip", "-batch", "-", script=outside)
        run(*self._inside, "ip", "-batch", "-", script=inside)
        self.process.stdin.write(b"\n")
        self.process.stdin.close()
        self.client = Client(f"http://{self.address}:8000", KEY)

    async def connect(self) -> None:
        async with asyncio.timeout(PATIENCE):
            while True:
                with suppress(Unavailable):
                    return await self.client.start()
                await asyncio.sleep(0.2)

    def drop_from(self, addresses: list[str]) -> None:
        run(*self._inside, "nft", "-f", "-", script=dropping([f"ip saddr {each}" for each in addresses]))

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def dropping(packets: list[str]) -> str:
    """Rules that drop those packets as they arrive, so that the sender is told nothing."""
    rules = "".join(f"{each} drop\n" for each in packets)
    chain = f"chain cut {{\ntype filter hook prerouting priority 0\n{rules}}}"
    return f"flush ruleset\ntable ip faults {{\n{chain}\n}}\n"


def cut(nodes: list[Node], pairs: list[tuple[str, str]]) -> None:
    """Only those pairs of addresses cannot reach each other. With none, all is healed."""
    both_ways = pairs + [(b, a) for a, b in pairs]
    run("nft", "-f", "-", script=dropping([f"ip saddr {a} ip daddr {b}" for a, b in both_ways]))
    for node in nodes:  # What the database and the callers send is not routed, so it is dropped here.
        node.drop_from([a for a, b in both_ways if b == node.address])


@dataclass
class Fault:
    title: str
    victim: str
    cut_from: tuple[str, ...]
    vanishes: bool = False
    splits_followers: bool = False


EVERYTHING = ("database", "callers", "leader", "follower", "other")
FAULTS = {
    "follower-vanishes": Fault("A follower vanishes", "follower", EVERYTHING, vanishes=True),
    "leader-vanishes": Fault("The leader vanishes", "leader", EVERYTHING, vanishes=True),
    "leader-vanishes-split": Fault(
        "The same, with the followers cut apart", "leader", EVERYTHING, vanishes=True, splits_followers=True
    ),
    "leader-alone": Fault(
        "The leader is cut from all but callers", "leader", ("database", "follower", "other")
    ),
    "leader-database": Fault("The leader is cut from the database", "leader", ("database",)),
    "leader-followers": Fault("The leader is cut from both followers", "leader", ("follower", "other")),
    "follower-leader": Fault("A follower is cut from the leader", "follower", ("leader",)),
    "follower-database": Fault("A follower is cut from the database", "follower", ("database",)),
}


async def submit(nodes: list[Node], number: int, key: str, acknowledged: list[str]) -> None:
    """As through a load balancer: a node that does not answer is passed over."""
    for turn in itertools.count(number):
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(1):
                handle = await nodes[turn % len(nodes)].client.submit(WORKFLOW, idempotency_key=key)
            return acknowledged.append(handle.id)


async def try_fault(name: str, nodes: list[Node], postgres: Postgres, ledger: Path) -> tuple[list[str], bool]:
    def leadership() -> tuple[int, str]:
        epoch, address = postgres.sql("SELECT epoch, address FROM callboard.lease").split("|")
        return int(epoch), json.loads(address)["host"]

    fault, (epoch, host), acknowledged = FAULTS[name], leadership(), list[str]()
    roles = dict(zip(EVERYTHING[2:], sorted(nodes, key=lambda node: node.address != host), strict=True))
    addresses = {"database": DATABASE, "callers": CALLERS} | {role: it.address for role, it in roles.items()}
    victim = roles[fault.victim]

    async def offer(seconds: float) -> None:
        for _ in range(round(seconds * RUNS_A_SECOND)):
            number = next(numbers)
            callers.create_task(submit(nodes, number, f"{name} {number}", acknowledged))
            await asyncio.sleep(1 / RUNS_A_SECOND)

    numbers = itertools.count()
    async with asyncio.timeout(FAULT_SECONDS + PATIENCE), asyncio.TaskGroup() as callers:
        await offer(2)
        began = time.time()
        gone = [(victim.address, addresses[each]) for each in fault.cut_from if each != fault.victim]
        cut(nodes, gone + [(addresses["follower"], addresses["other"])] * fault.splits_followers)
        under_way = set(acknowledged)
        if fault.vanishes:
            victim.kill()
            nodes.remove(victim)
        await offer(FAULT_SECONDS)
        healed = time.time()
        cut(nodes, gone if fault.vanishes else [])
        await offer(3)

    ended, give_up_at = {}, time.monotonic() + PATIENCE
    for id in acknowledged:
        with suppress(NotFound, TimeoutError):
            view = await nodes[0].client.run(id).wait(max(give_up_at - time.monotonic(), 0.1))
            if view.state == "completed" and view.ended_at is not None:
                ended[id] = view.ended_at.timestamp()
    moments = sorted([began, healed, *(at for at in ended.values() if began < at < healed)])
    pause = max(b - a for a, b in itertools.pairwise(moments))
    caught_up = max(ended.get(id, float("inf")) for id in under_way) - began
    starts = Counter(line for line in ledger.read_text().splitlines() if line.split()[0] in ended)
    lost, repeated = len(acknowledged) - len(ended), starts.total() - len(starts)
    figures = [
        len(acknowledged),
        lost,
        f"{pause:.1f} s",
        f"{caught_up:.1f} s",
        repeated,
        leadership()[0] - epoch,
    ]
    return [fault.title, *map(str, figures)], not lost and max(pause, caught_up) <= LONGEST_PAUSE


async def try_faults(names: list[str], postgres: Postgres, ledger: Path) -> bool:
    url, numbers, nodes = postgres.url().replace("127.0.0.1", DATABASE), itertools.count(), list[Node]()
    headings = ["Fault", "Acknowledged", "Lost", "Longest pause", "Earlier runs done", "Repeats", "Elections"]
    table, passed = Table(f"{RUNS_A_SECOND} runs a second, each fault for {FAULT_SECONDS} s", headings), True
    async with AsyncExitStack() as stack:
        for name in names:
            started = [Node(next(numbers), url, ledger) for _ in range(3 - len(nodes))]
            for node in started:
                stack.callback(node.kill)
                await node.connect()
                stack.push_async_callback(node.client.close)
            nodes += started
            row, held = await try_fault(name, nodes, postgres, ledger)
            print(*row, sep="; ", file=sys.stderr)
            table.rows.append(row)
            passed &= held
    meanings = [
        "Longest pause: the longest time, during the fault, in which no run finished.",
        "Earlier runs done: from the fault until every run acknowledged before it had finished.",
        "Repeats: steps that were started again, because their node was cut off or had vanished.",
    ]
    show(meanings, [table])
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=f"Of {', '.join(FAULTS)}; by default all")
    parser.add_argument("--logs", type=Path, help="A folder in which to leave the nodes' logs")
    options = parser.parse_args()
    if unknown := set(options.faults) - FAULTS.keys():
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    if os.environ.get("PARTITIONS_APART") is None:
        as_user = ("--map-current-user", "--keep-caps") if os.geteuid() else ()
        command = ["unshare", *as_user, *APART, sys.executable, "-m", "bench.partitions", *sys.argv[1:]]
        os.execvpe("unshare", command, {**os.environ, "PARTITIONS_APART": "1"})
    if os.getpid() != 1:
        sys.exit("This changes the firewall, so it runs only in namespaces that it has made itself")
    run(
        "ip",
        "-batch",
        "-",
        script=f"link set lo up\naddress add {DATABASE} dev lo\naddress add {CALLERS} dev lo",
    )
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    with Postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        postgres.configure(listen_addresses=f"127.0.0.1,{DATABASE}")
        with open(postgres.folder / "data/pg_hba.conf", "a") as admitted:
            admitted.write("host all all 192.0.2.0/24 password\n")
        postgres.restart()
        ledger = (options.logs or Path(folder)).absolute() / "ledger"
        passed = asyncio.run(try_faults(options.faults or list(FAULTS), postgres, ledger))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
