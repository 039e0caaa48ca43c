"""google-cloud-datastore, with a thread for each caller."""

from concurrent.futures import ThreadPoolExecutor

from google.cloud import datastore

from harness import CALL, CALLERS, SAMPLE, measure

client = datastore.Client()


def entity(id):
    made = datastore.Entity(client.key("Task", id), exclude_from_indexes=tuple(SAMPLE))
    made.update(SAMPLE)
    return made


def get(ids):
    assert len(client.get_multi([client.key("Task", id) for id in ids])) == len(ids)


def put(ids):
    client.put_multi([entity(id) for id in ids])


def scan(ids):
    assert sum(1 for _ in client.query(kind="Task").fetch()) == len(ids)


# The client's own get and put are its get_multi and put_multi of one.
call = {"get": get, "get_all": get, "put": put, "put_all": put, "scan": scan}[CALL]


def caller(turns):
    for ids in turns:
        call(ids)


with ThreadPoolExecutor(CALLERS) as threads:
    measure(lambda callers: list(threads.map(caller, callers)))
