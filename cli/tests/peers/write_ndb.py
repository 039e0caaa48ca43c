"""Has NDB store what a few years of an application leave behind. Usage: write_ndb.py PROJECT"""

import datetime
import sys

from google.cloud import ndb


class Geo(ndb.Model):
    point = ndb.GeoPtProperty()


class Place(ndb.Model):
    city = ndb.StringProperty()
    note = ndb.TextProperty()
    geo = ndb.StructuredProperty(Geo)
    photo = ndb.BlobProperty(compressed=True)


class Memo(ndb.Model):
    text = ndb.TextProperty()
    page = ndb.IntegerProperty()


class Animal(ndb.PolyModel):
    """Every class of it has had one definition."""

    name = ndb.StringProperty("displayName")
    unset = ndb.StringProperty()
    tags = ndb.StringProperty(repeated=True)
    seen = ndb.DateTimeProperty(auto_now=True)
    born = ndb.DateProperty()
    fed = ndb.TimeProperty()
    story = ndb.TextProperty(compressed=True)
    scans = ndb.BlobProperty(compressed=True, repeated=True)
    settings = ndb.JsonProperty()
    history = ndb.JsonProperty(compressed=True)
    pickled = ndb.PickleProperty()
    home = ndb.StructuredProperty(Place)
    visits = ndb.StructuredProperty(Place, repeated=True)
    memo = ndb.LocalStructuredProperty(Memo)
    memos = ndb.LocalStructuredProperty(Memo, repeated=True, compressed=True)
    keeper = ndb.KeyProperty()


class Cat(Animal):
    lives = ndb.IntegerProperty()


class Lion(Cat):
    pride = ndb.StringProperty()


class Keeper(ndb.Expando):
    """Its properties have come, gone and changed their types."""

    home = ndb.StructuredProperty(Place)


class Shift(ndb.Model):
    number = ndb.IntegerProperty()


def place(city):
    geo = Geo(point=ndb.GeoPt(1.5, -2.5))
    return Place(city=city, note=city and "in " + city, geo=geo, photo=b"\xff\x00")


def animal(n):
    model, own = [(Animal, {}), (Cat, {"lives": 9}), (Lion, {"lives": 1, "pride": "north"})][n % 3]
    return model(
        name="naïve" if n % 5 else None,
        tags=["a", "b"][: n % 3],
        born=datetime.date(1969, 7, 20),
        fed=datetime.time(17, 30),
        story="é" * 2000 if n % 2 else None,
        scans=[b"\x00", b"\xff"][: n % 3],
        settings={"é": [1, n]} if n % 4 else n,
        history=["😀"],
        pickled={1, 2},
        home=place("Oslo") if n % 4 else None,
        visits=[place(city) for city in ["Rome", None, "Bern"][: n % 4]],
        memo=Memo(text="m", page=n) if n % 2 else None,
        memos=[Memo(text="m")] * (n % 2),
        keeper=ndb.Key(Keeper, "k1"),
        **own,
    )


def keeper(n):
    properties = {
        "type": [7, "seven", None, 7.5][n % 4],
        "phones": ["1", "2"] if n % 2 else "3",
        "big": [2**63 - 1, -(2**63), float("nan"), float("inf")][n % 4],
        "friend": [ndb.Key("Gone", 1), ndb.Key("Keeper", "a/b", namespace="other")][n % 2],
    }
    if n % 3 == 0:
        properties["addedLater"] = True
    return Keeper(id=f"k{n}", home=place("Oslo"), **properties)


with ndb.Client(project=sys.argv[1]).context(cache_policy=False):
    ndb.put_multi([animal(n) for n in range(24)] + [keeper(n) for n in range(8)])
    with ndb.get_context().new(legacy_data=False).use():
        ndb.put_multi([keeper(n) for n in range(8, 12)])
    # One at a time, so that the numbers rise with the times of creation.
    for number in range(12):
        Shift(parent=ndb.Key(Keeper, "k1"), number=number).put()
