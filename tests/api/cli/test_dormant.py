import re

from callboard import App, blocking


def test_a_dormant_schedule_is_listed_as_such_and_keeps_a_pause(local):
    old = App("shop")
    old.schedule("report", "@daily", "send_report")
    for app in (old, App("shop")):
        with blocking.Engine("shop.db", app):
            pass
    assert re.search(r"report .* dormant\n", local("cron", "list", "--db", "shop.db").stdout)
    assert re.search("State +dormant, paused", local("cron", "pause", "report", "--db", "shop.db").stdout)
