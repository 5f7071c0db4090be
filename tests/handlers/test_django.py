"""A real Django site: under `callboard serve`, and under gunicorn."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from callboard import blocking

from tests.api.cli.command import environment, read_until, started
from tests.handlers.test_signals import until
from tests.serving import API_KEY, CREDENTIALS, ServerProcess

SITE = Path(__file__).with_name("site")


def site_variables(**database):
    return {
        "PYTHONPATH": str(SITE),
        "DJANGO_SETTINGS_MODULE": "shop_settings",
        "SHOP_DATABASE": json.dumps(database),
    }


@pytest.mark.parametrize("max_age", [0, None])
def test_no_attempt_fails_after_the_database_drops_its_connections(tmp_path, postgres, postgres_url, max_age):
    name = postgres_url.rpartition("/")[2]
    variables = site_variables(
        ENGINE="django.db.backends.postgresql",
        NAME=name,
        USER=postgres.user,
        PASSWORD=postgres.password,
        HOST="127.0.0.1",
        PORT=postgres.port,
        CONN_MAX_AGE=max_age,
    )
    sessions = f"FROM pg_stat_activity WHERE datname = '{name}'"
    arguments = ("serve", "--mode", "worker", "--db", "s.db", "--app", "shop_entry:app")
    with started(*arguments, cwd=tmp_path, **variables) as server:
        read_until(server.stdout, "Running tasks")
        with blocking.Engine(tmp_path / "s.db", passive=True) as engine:
            for task in ("thread", "async", "process", "async_process", "to_thread"):
                for _ in range(2):
                    postgres.sql(f"SELECT pg_terminate_backend(pid, 5000) {sessions}")
                    view = engine.enqueue(task).wait(30)
                    assert (task, view.error, view.result) == (task, None, 42)
                if max_age == 0 or "async" in task:
                    until(lambda: postgres.sql(f"SELECT count(*) {sessions}") == "0")


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("remote"), *CREDENTIALS) as server:
        yield {"SHOP_URL": server.url, "SHOP_TOKEN": API_KEY}


@pytest.mark.parametrize(
    ("options", "role"),
    [("-k gevent", "follower"), ("-k gevent --preload", "leader"), ("--threads 2 --preload", "leader")],
)
def test_a_site_under_gunicorn_runs_jobs_and_its_own_queries(tmp_path, remote, options, role):
    leader = blocking.Engine(tmp_path / "s.db") if role == "follower" else nullcontext()
    variables = environment(
        **site_variables(ENGINE="django.db.backends.sqlite3", NAME="site.db"), **remote, HOME=str(tmp_path)
    )
    with leader, socket.create_server(("127.0.0.1", 0)) as listener:

        def get(path):
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/{path}"
            with build_opener(ProxyHandler({})).open(url, timeout=20) as reply:
                return reply.read().decode()

        command = [sys.executable, "-m", "gunicorn", "-c", SITE / "gunicorn_hooks.py", *options.split()]
        command += ["-b", f"fd://{listener.fileno()}", "shop_web:application"]
        with subprocess.Popen(command, cwd=tmp_path, env=variables, pass_fds=[listener.fileno()]) as server:
            try:
                with ThreadPoolExecutor(1) as aside:
                    waiting = aside.submit(get, "forever")
                    tasks = ("thread", "async", "to_thread", "process", "command")
                    paths = ["orm", "client", *(f"job/{task}" for task in tasks)]
                    answers = {path: get(path) for path in paths}
                    assert (get("release"), waiting.result()) == ("1", "cancelled")
                assert answers == dict.fromkeys(paths, "42")
            finally:
                server.terminate()
            assert server.wait(30) == 0


def test_importing_callboard_loads_none_of_what_it_adapts_to():
    names = {"django", "asgiref", "gevent", "gunicorn", "psycopg", "psutil"}
    script = f"import sys; from callboard import Engine, blocking; print(*{names} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def test_a_forked_child_starts_the_engine_and_client_that_its_parent_has_open(tmp_path, remote):
    script = """if True:
        import os, sys
        from callboard import blocking

        engine = blocking.Engine("s.db")
        client = blocking.Client(os.environ["SHOP_URL"], os.environ["SHOP_TOKEN"])
        with engine, client:
            if pid := os.fork():
                print(os.waitpid(pid, 0)[1])
            else:
                engine.start(), client.start()
            print(engine.role, *[each.enqueue("mail").get().task for each in (engine, client)])
    """
    command, variables = [sys.executable, "-u", "-c", script], environment(**remote)
    output = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True, timeout=60)
    assert output.splitlines() == ["follower mail mail", "0", "leader mail mail"]
