"""A real Django site: its web servers, its worker, its transactions, its tests and its checks."""

import json
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest
from callboard import blocking

from tests.django_app.running import MANAGE, Site

SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=60) as reply:
        return json.load(reply)


@pytest.mark.parametrize("server", ["runserver", "preload"])
def test_views_start_work_that_the_worker_runs(working_site, server):
    """The dashboard's tests do the same under plain gunicorn and uvicorn."""
    with working_site.web(server) as url:
        assert get(f"{url}/order/{server}")["result"] == server
        assert get(f"{url}/async/a-{server}") == {"result": f"a-{server}", "state": "completed"}


def test_runserver_serves_the_dashboard_and_the_api(working_site):
    """Its wsgiref takes a header's name only as an exact str."""
    browser = build_opener(ProxyHandler({}), HTTPCookieProcessor())
    with working_site.web("runserver") as url:
        for path in ("sign-in/admin", "ops/", "ops/dashboard/", "ops/api/v1/whoami"):
            with browser.open(f"{url}/{path}", timeout=60) as reply:
                assert reply.status == 200 and reply.read()


def test_the_worker_runs_every_kind_of_handler_and_commands_use_the_sites_store(working_site):
    with blocking.Engine(working_site.folder / "store.db", passive=True) as engine:
        assert isinstance(engine.enqueue("count").result(30), int)
        passed_on = engine.job(engine.enqueue("pass_on", {"name": "nobody"}).result(30))
        assert passed_on.wait(30).attempts[0].error_type.endswith("DoesNotExist")
    others = {"CALLBOARD_DB": "other.db", "CALLBOARD_URL": "not an address"}
    listed = working_site.manage("callboard", "cron", "list", "--settings=shop.settings", "--json", **others)
    assert '"nightly"' in listed


def test_a_lifespan_may_query_and_live_runs_are_checked_against_the_sites_app(working_site):
    with blocking.Engine(working_site.folder / "store.db", passive=True) as engine:
        assert "auth_group" in engine.enqueue("started_with").result(30)
        engine.submit("waiting")
    assert "1 run" in working_site.manage("callboard", "workflow", "check")


@pytest.mark.parametrize("store", ["joins", "waits"])
def test_work_follows_the_transaction(tmp_path, request, store):
    site = Site(tmp_path, DATABASES={"default": SQLITE, "other": SQLITE | {"NAME": "other.db"}})
    if store == "joins":
        postgres, name = request.getfixturevalue("postgres"), request.getfixturevalue("postgres_url")
        site.settings["CALLBOARD"] = {"APP": "shop.tasks:app"}
        site.settings["DATABASES"]["default"] = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": name.rpartition("/")[2],
            "USER": postgres.user,
            "PASSWORD": postgres.password,
            "HOST": "127.0.0.1",
            "PORT": postgres.port,
            "OPTIONS": {"sslmode": "disable", "server_side_binding": True},
        }
    assert site.run("-m", "shop.atomic_blocks", store) == (0, "")
    assert ("callboard.W002" in site.manage("check", "--deploy", "--tag", "callboard")) == (store == "waits")


def test_the_test_runner_never_touches_the_real_store(tmp_path):
    assert "Ran 5 tests" in Site(tmp_path).manage("test", "shop.suite")
    assert list(tmp_path.glob("store*")) == []


WRONG_SETTINGS = [
    ({}, 'not PostgreSQL, so set CALLBOARD["STORE"]'),
    ("s.db", "must be a dict, not str"),
    ({"STORES": "s.db"}, "did you mean 'STORE'"),
    ({"STORE": ""}, "not empty"),
    ({"STORE": ":memory:"}, "no worker could reach"),
    ({"STORE": "redis://:secret@cache"}, "not a redis:// URL"),
    ({"STORE": "s.db", "APP": "shop.tasks"}, 'must look like "shop.tasks:app"'),
    ({"STORE": "s.db", "APP": "shop.task:app"}, "there is no module 'shop.task'"),
    ({"STORE": "s.db", "APP": "shop.tasks:find"}, "no callboard.App named 'find'"),
    ({"STORE": "s.db", "AUTHORIZE": "shop.nobody"}, "cannot be imported"),
    ({"STORE": "s.db", "LIMITS": {"bytes": 1}}, 'CALLBOARD["LIMITS"]'),
    ({"STORE": "s.db"}, "no worker of this site will run billing.tasks.narrate"),
]
CHECK_EACH = """
import json, os
from django.core.checks import run_checks
from django.test import override_settings
for setting in json.loads(os.environ["WRONG"]):
    with override_settings(CALLBOARD=setting):
        print(run_checks(tags=["callboard"])[-1].msg)
"""


def test_a_wrong_setting_gets_one_line(tmp_path):
    wrong = json.dumps([setting for setting, _ in WRONG_SETTINGS])
    lines = Site(tmp_path).manage("shell", "-v0", "-c", CHECK_EACH, WRONG=wrong).splitlines()
    for line, (_, wanted) in zip(lines, WRONG_SETTINGS, strict=True):
        assert wanted in line and "secret" not in line
    code, output = Site(tmp_path, CALLBOARD={"STORE": 5}).run(MANAGE, "callboard", "worker")
    assert (code, output.count("\n")) == (2, 1) and 'CALLBOARD["STORE"] must be' in output


def test_a_command_that_has_the_store_to_itself_follows_the_setting(tmp_path):
    setting = {"STORE": "store.db", "DEFAULT_QUEUE": "shop", "LIMITS": {"steps": 1}}
    site, enqueue = Site(tmp_path, CALLBOARD=setting), ("callboard", "job", "enqueue", "charge")
    assert '"queue": "shop"' in site.manage(*enqueue, "--json")
    steps = [{"name": name, "task_name": "charge"} for name in "ab"]
    (tmp_path / "flow.json").write_text(json.dumps({"name": "two", "steps": steps}))
    code, output = site.run(MANAGE, "callboard", "workflow", "create", "--file", "flow.json")
    assert code == 2 and "steps" in output, output
    assert '"queue": "default"' in site.manage(*enqueue, "--json", "--db", "other.db")
