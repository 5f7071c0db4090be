"""Importing this needs Django to have been set up."""

import asyncio
import subprocess

from asgiref.sync import sync_to_async
from callboard import App
from django.contrib.contenttypes.models import ContentType
from django.db import connections

app = App("shop")


def query():
    with connections[ContentType.objects.db].cursor() as cursor:
        cursor.execute("select 42")
        return cursor.fetchone()[0]


async def query_async():
    return await sync_to_async(query)()


app.task(query, name="thread", max_retries=0)
app.task(query, name="process", executor="process", max_retries=0)
app.task(query_async, name="async", max_retries=0)
app.task(query_async, name="async_process", executor="process", max_retries=0)


@app.task(max_retries=0)
async def to_thread():
    return await asyncio.to_thread(query)


@app.task(max_retries=0)
def command():
    return subprocess.run("exit 42", shell=True).returncode
