"""A Django project whose views, tools and listeners all use the ORM."""

import django
from django.conf import settings
from django.db import connection, models
from django.db.backends.signals import connection_created
from django.http import HttpResponse, StreamingHttpResponse
from django.test import Client
from django.urls import path

from fanloop import Agent
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore
from fanloop.sync import SyncRuns

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db", "CONN_MAX_AGE": None}
settings.configure(DATABASES={"default": database}, ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
django.setup()


class Note(models.Model):
    text = models.TextField()

    class Meta:
        app_label = "shop"


def count() -> str:
    return f"{Note.objects.filter(text='run_started').count() > 0} {connection.in_atomic_block}"


def orders():
    return Note.objects.filter(text="order").values_list("text", flat=True)


def record(event):
    Note.objects.create(text=event.type)


def ask(request):
    return HttpResponse(agent.run_sync("call count", on_event=record).text)


def stream(request):
    def text():
        with agent.stream_sync("call orders") as run:
            yield from run.text_stream

    return StreamingHttpResponse(text())


def turn(request):
    runs.start("chat", "call count")
    return HttpResponse(runs.wait("chat").messages[-1]["content"][0]["text"])


agent = Agent("claude-sonnet-5-6", tools=[count, orders])
runs = SyncRuns(Runs(SQLiteStore("store.db"), agent))
urlpatterns = [path(view.__name__, view) for view in (ask, stream, turn)]

with connection.schema_editor() as editor:
    editor.create_model(Note)
Note.objects.create(text="order")
made = []
connection_created.connect(lambda connection, **_: made.append(connection), weak=False)
for name in ("ask", "stream", "turn"):
    print(Client().get(f"/{name}").getvalue().decode())
print("opened", len(made), "left open", sum(each.connection is not None for each in made))
connection.close()
