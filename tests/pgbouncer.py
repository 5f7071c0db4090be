"""A throwaway PgBouncer on loopback, in front of a `Postgres`."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.postgres import free_port


class PgBouncer:
    """It has PgBouncer's stock settings, and so session mode, except for those given."""

    def __init__(self, server, **settings):
        self.program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if self.program is None:
            give_up = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
            give_up("PgBouncer is not installed: `apt-get install pgbouncer` or `brew install pgbouncer`")
        self.server, self.settings, self.port = server, settings, free_port()

    def url(self, direct_url):
        """The same store, by way of the pooler."""
        return direct_url.replace(f":{self.server.port}/", f":{self.port}/")

    def __enter__(self):
        server = self.server
        self.folder = Path(tempfile.mkdtemp(dir=server.folder))
        self.folder.chmod(0o755)
        settings = {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": ""}
        settings |= {"auth_type": "plain", "auth_file": "users", **self.settings}
        (self.folder / "users").write_text(f'"{server.user}" "{server.password}"\n')
        (self.folder / "settings.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n[pgbouncer]\n"
            + "".join(f"{name} = {value}\n" for name, value in settings.items())
        )
        with open(self.folder / "log", "w") as log:
            command = [self.program, "settings.ini"]
            self._process = subprocess.Popen(command, cwd=self.folder, stderr=log, **server.account)
        while self._process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.01)
        raise RuntimeError(f"pgbouncer failed: {(self.folder / 'log').read_text()}")

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    """In transaction mode, in front of `postgres`. It gives each transaction the longest-idle session."""
    with PgBouncer(postgres, pool_mode="transaction", server_round_robin=1, server_idle_timeout=2) as pooler:
        yield pooler
