"""google-cloud-datastore's side of the tests in mod.rs."""

import datetime
import sys

from google.cloud import datastore
from google.cloud.datastore.helpers import GeoPoint
from google.cloud.datastore.query import PropertyFilter

project, step, *arguments = sys.argv[1:]
client = datastore.Client(project=project)


def embedded(excluded=(), key=None, **properties):
    entity = datastore.Entity(key, exclude_from_indexes=excluded)
    entity.update(properties)
    return entity


def sample(name, score):
    return embedded(
        key=client.key("Thing", name),
        excluded=("body", "data"),
        score=score,
        name="naïve",
        body="x" * 2000,
        ratio=2.0,
        done=True,
        nothing=None,
        data=b"\x00\xff",
        at=datetime.datetime(2020, 1, 2, 3, 4, 5, 678000, datetime.timezone.utc),
        place=GeoPoint(1.5, -2.5),
        owner=client.key("Owner", 7),
        tags=["a", "b"],
        empty=[],
        home=embedded(("note",), city="Oslo", note="n"),
        visits=[embedded(("note",), city=city, note="n") for city in ("Rome", "Bern")],
    )


def found(*filters):
    query = client.query(kind="Thing", filters=[PropertyFilter(*it) for it in filters])
    return sorted(entity.key.name for entity in query.fetch())


def plain(value):
    """An entity's values, without the order in which its exclusions were listed."""
    if isinstance(value, dict):
        return {name: plain(it) for name, it in value.items()}, set(value.exclude_from_indexes)
    return [plain(it) for it in value] if isinstance(value, list) else value


if step == "write":
    entity = sample("theirs", 1)
    entity._meanings["body"] = (15, entity["body"])
    client.put(entity)
    print(entity.key.to_legacy_urlsafe(location_prefix="s~").decode())
else:
    for name, score in (("theirs", 2), ("ours", 1)):
        assert plain(client.get(client.key("Thing", name))) == plain(sample(name, score)), name
        assert found(("score", "=", score)) == [name]
    for name in ("name", "ratio", "done", "nothing", "at", "owner"):
        assert found((name, "=", sample("any", 0)[name])) == ["ours", "theirs"], name
    # The emulator cannot filter on the structs in a list, whoever wrote them.
    for name, value in (("tags", "b"), ("home.city", "Oslo")):
        assert found((name, "=", value)) == ["ours", "theirs"], name

    ours = client.get(datastore.Key.from_legacy_urlsafe(arguments[0]))
    ours["score"] = 3
    client.put(ours)
