"""google-cloud-ndb, with a tasklet for each caller so that it batches, and with no cache."""

import datetime

from google.cloud import ndb

from harness import CALL, SAMPLE, measure


class Task(ndb.Model):
    points = ndb.IntegerProperty(indexed=False)
    priority = ndb.IntegerProperty(indexed=False)
    title = ndb.TextProperty()
    owner = ndb.TextProperty()
    status = ndb.TextProperty()
    notes = ndb.TextProperty()
    progress = ndb.FloatProperty(indexed=False)
    done = ndb.BooleanProperty(indexed=False)
    created = ndb.DateTimeProperty(indexed=False, tzinfo=datetime.timezone.utc)
    tags = ndb.TextProperty(repeated=True)


@ndb.tasklet
def caller(turns):
    for ids in turns:
        if CALL == "get":
            assert (yield ndb.Key(Task, ids[0]).get_async())
        elif CALL == "put":
            yield Task(id=ids[0], **SAMPLE).put_async()
        elif CALL == "get_all":
            assert all((yield ndb.get_multi_async([ndb.Key(Task, id) for id in ids])))
        elif CALL == "put_all":
            yield ndb.put_multi_async([Task(id=id, **SAMPLE) for id in ids])
        else:
            assert sum(1 for _ in Task.query()) == len(ids)


def run_callers(callers):
    for running in [caller(turns) for turns in callers]:
        running.result()


with ndb.Client().context(cache_policy=False):
    measure(run_callers)
