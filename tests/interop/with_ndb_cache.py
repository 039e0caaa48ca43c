"""google-cloud-ndb's side of ndb_cache/race.rs. Each line of input starts the next step."""

import json
import os
import sys
import threading
import traceback

import redis
from google.cloud import ndb

project, url, *ids = sys.argv[1:]
client = ndb.Client(project=project)
server = redis.Redis.from_url(url)
stop = threading.Event()
# For `list.append`, which threads can share.
seen = {"reads": [], "hits": [], "stale_reads": [], "writes": []}


class Tally(ndb.Model):
    ours = ndb.IntegerProperty(indexed=False)
    theirs = ndb.IntegerProperty(indexed=False)


class Cache(ndb.RedisCache):
    """Counts the hits of the threads that only read."""

    def get(self, keys):
        values = super().get(keys)
        if threading.current_thread().name == "read":
            seen["hits"].extend(value for value in values if value and value.startswith(b"\n"))
        return values


def context():
    return client.context(global_cache=Cache(server), cache_policy=False)


def read(id):
    floor = int(server.get(f"floor:{id}") or 0)
    seen["reads"].append(id)
    if Tally.get_by_id(int(id)).ours < floor:
        seen["stale_reads"].append(id)
    stop.wait(0.002)


def add_one(id):
    tally = Tally.get_by_id(int(id))
    tally.theirs += 1
    tally.put()


def write(id):
    ndb.transaction(lambda: add_one(id), retries=20)
    seen["writes"].append(id)
    stop.wait(0.05)


def repeat(step):
    try:
        with context():
            while not stop.is_set():
                for id in ids:
                    step(id)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


input()
threads = [
    threading.Thread(target=repeat, args=[step], name=step.__name__, daemon=True) for step in (read, read, write)
]
for thread in threads:
    thread.start()
print("racing", flush=True)

input()
stop.set()
for thread in threads:
    thread.join()
with context():
    for id in ids:
        read(id)
    print("cached", flush=True)

    input()
    for id in ids:
        add_one(id)
        seen["writes"].append(id)
print(json.dumps({name: len(events) for name, events in seen.items()}), flush=True)
