"""google-cloud-ndb's side of the tests in mod.rs."""

import datetime
import sys

from google.cloud import ndb

project, step, *arguments = sys.argv[1:]


class Geo(ndb.Model):
    lat = ndb.FloatProperty()


class Place(ndb.Model):
    city = ndb.StringProperty()
    note = ndb.TextProperty()
    geo = ndb.StructuredProperty(Geo)
    photo = ndb.BlobProperty(compressed=True)


class Memo(ndb.Model):
    text = ndb.TextProperty()
    page = ndb.IntegerProperty(indexed=False)


class Animal(ndb.PolyModel):
    score = ndb.IntegerProperty()
    name = ndb.StringProperty()
    unset = ndb.StringProperty()
    tags = ndb.StringProperty(repeated=True)
    at = ndb.DateTimeProperty()
    born = ndb.DateProperty()
    fed = ndb.TimeProperty()
    story = ndb.TextProperty(compressed=True)
    scans = ndb.BlobProperty(compressed=True, repeated=True)
    settings = ndb.JsonProperty()
    history = ndb.JsonProperty(compressed=True)
    home = ndb.StructuredProperty(Place)
    visits = ndb.StructuredProperty(Place, repeated=True)
    memo = ndb.LocalStructuredProperty(Memo)


class Cat(Animal):
    pass


class Lion(Cat):
    pass


def sample(name, score, cities=("Rome", "Bern"), page=1):
    def place(city):
        return Place(city=city, note="in " + city, geo=Geo(lat=1.5), photo=city.encode())

    return Lion(
        id=name,
        score=score,
        name="naïve",
        tags=["a", "b"],
        at=datetime.datetime(2020, 1, 2, 3, 4, 5, 678000),
        born=datetime.date(1969, 7, 20),
        fed=datetime.time(17, 30),
        story="é" * 2000,
        scans=[b"\x00", b"\xff"],
        settings={"é": [1, 2]},
        history=["😀"],
        home=place("Oslo"),
        visits=[place(city) for city in cities],
        memo=Memo(text="m", page=page),
    )


def found(query):
    return sorted(key.id() for key in query.fetch(keys_only=True))


def write():
    print(sample("theirs", 1).put().urlsafe().decode())
    with ndb.get_context().new(legacy_data=False).use():
        sample("modern", 0).put()


def check():
    edited = sample("modern", 0, cities=("Bern", "Rome"), page=2)
    for expected in (sample("theirs", 2, cities=("Bern", "Rome"), page=2), sample("ours", 1), edited):
        stored = expected.key.get()
        assert type(stored) is Lion and stored.to_dict() == expected.to_dict(), stored
        assert found(Cat.query(Animal.score == expected.score)) == [expected.key.id()]
    filters = [getattr(Animal, name) == getattr(edited, name) for name in ("name", "unset", "at", "born", "fed")]
    for matches in filters + [Animal.tags == "b", Animal.home.city == "Oslo"]:
        assert found(Lion.query(matches)) == ["modern", "ours", "theirs"], matches
    # The emulator can filter on the structs in a list only under dotted names.
    for matches in (Animal.visits.city == "Bern", ndb.FilterNode("visits.geo.lat", "=", 1.5)):
        assert {"ours", "theirs"} <= set(found(Lion.query(matches))), matches

    ours = ndb.Key(urlsafe=arguments[0]).get()
    ours.score = 3
    ours.put()


with ndb.Client(project=project).context(cache_policy=False):
    {"write": write, "check": check}[step]()
