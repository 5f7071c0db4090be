"""A throwaway PostgreSQL on loopback, started from the installed binaries."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

HOW_TO_GET_IT = (
    "PostgreSQL's server is not installed: `apt-get install postgresql` or `brew install postgresql`, "
    "or put initdb and pg_ctl on PATH"
)


def find_binaries():
    """The folder that holds initdb, pg_ctl and psql, or None."""
    on_path = [Path(found).resolve() for found in [shutil.which("initdb")] if found]
    packaged = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest_first = sorted(packaged, key=lambda path: float(path.parents[1].name), reverse=True)
    return next((path.parent for path in on_path + newest_first), None)


class Postgres:
    """`durable=False` skips the server's flushes, which only a power cut would show. Benchmarks need True."""

    user = "callboard"
    password = "throwaway-password"

    def __init__(self, *, durable=True):
        self.binaries = find_binaries()
        if self.binaries is None:
            raise RuntimeError(HOW_TO_GET_IT)
        self.durable = durable
        self.folder = None
        self.port = None
        self._numbers = itertools.count(1)
        self._account = {}
        if os.geteuid() == 0:  # The server refuses to run as root.
            import pwd

            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.destroy()
            raise
        return self

    def __exit__(self, *_):
        self.destroy()

    def start(self):
        """Returns once it takes connections. After `stop`, it comes back with the same data and port."""
        if self.folder is None:
            self._create()
        self._run("pg_ctl", "start", "--wait", "-D", "data", "-l", "log")

    def stop(self, mode="fast"):
        """`mode="immediate"` is a crash, from which the next start recovers."""
        if self.folder and (self.folder / "data/postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "-D", "data", "-m", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def destroy(self):
        self.stop("immediate")
        if self.folder:
            shutil.rmtree(self.folder)
            self.folder = None

    def url(self, database="postgres"):
        return f"postgresql://{self.user}:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"test_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def sql(self, statement, url=None):
        """Runs SQL as the superuser, and gives what it prints."""
        return self._run("psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", statement, url or self.url()).strip()

    def _create(self):
        self.folder = Path(tempfile.mkdtemp(prefix="callboard-postgres-"))
        (self.folder / "password").write_text(self.password)
        if self._account:
            for path in (self.folder, self.folder / "password"):
                os.chown(path, self._account["user"], self._account["group"])
        self._run(
            *("initdb", "-D", "data", "-U", self.user, "--pwfile=password", "--auth=password"),
            *("--encoding=UTF8", "--locale=C", "--no-sync"),
        )
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        with open(self.folder / "data/postgresql.conf", "a") as settings:
            settings.write(f"listen_addresses = '127.0.0.1'\nport = {self.port}\n")
            settings.write(f"unix_socket_directories = ''\nfsync = {self.durable}\n")

    def _run(self, program, *arguments):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        done = subprocess.run(
            [self.binaries / program, *arguments],
            cwd=self.folder,
            env={**environment, "LC_ALL": "C", "HOME": str(self.folder)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
            **self._account,
        )
        if done.returncode:
            log = self.folder / "log"
            tail = log.read_text()[-2000:] if log.exists() else ""
            raise RuntimeError(f"{program} failed: {done.stderr}{tail}")
        return done.stdout
