import os

from callboard import blocking
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

application = get_wsgi_application()

from shop_chores import app, query  # noqa: E402

engine = blocking.Engine("s.db", app)
client = blocking.Client(os.environ["SHOP_URL"], os.environ["SHOP_TOKEN"])


def run(request, task):
    view = engine.enqueue(task).wait(30)
    return HttpResponse(view.error or view.result)


urlpatterns = [
    path("job/<task>", run),
    path("orm", lambda request: HttpResponse(query())),
    path("client", lambda request: HttpResponse(client.enqueue("elsewhere", {"n": 42}).get().payload["n"])),
    path("forever", lambda request: HttpResponse(engine.enqueue("unserved").wait(30).state)),
    path("release", lambda request: HttpResponse(len([engine.job(job.id).cancel() for job in unserved()]))),
]


def unserved():
    return engine.list_jobs(task="unserved").items
