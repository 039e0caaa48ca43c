"""A null Datastore server. A query of the kind `Rows1000` finds 1,000 entities, and writes are forgotten.

It prints its address, and ends with its input.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.cloud import datastore
from google.cloud.datastore import helpers
from google.cloud.datastore_v1 import types
from google.protobuf.timestamp_pb2 import Timestamp

BATCH = 300
FIRST_ID = 5_000_000_000_000_000
NOW = Timestamp(seconds=1_700_000_000)


def sample():
    entity = datastore.Entity(exclude_from_indexes=["notes", "data"])
    entity.update(
        title="Water the plants",
        notes="The ferns need less than you think. " * 3,
        done=False,
        points=1234567,
        ratio=0.625,
        created=NOW.ToDatetime(),
        owner=datastore.Key("User", "ada", project="bench"),
        tags=["home", "weekly", "green"],
        data=bytes(range(32)),
        place={"city": "Oslo", "zip": 150},
    )
    return helpers.entity_to_protobuf(entity)._pb


SAMPLE = sample()


def run_query(request, reply):
    kind = request.query.kind[0].name
    rows = int(kind.removeprefix("Rows"))
    start = int(request.query.start_cursor or 0)
    limit = start + request.query.limit.value if request.query.HasField("limit") else rows
    end = min(rows, limit, start + BATCH)
    for row in range(start, end):
        result = reply.batch.entity_results.add(version=1, cursor=b"%040d" % (row + 1))
        result.entity.CopyFrom(SAMPLE)
        result.entity.key.partition_id.project_id = request.project_id
        result.entity.key.path.add(kind=kind, id=FIRST_ID + row)
    reply.batch.end_cursor = b"%040d" % end
    reply.batch.entity_result_type = "FULL"
    more = "NO_MORE_RESULTS" if end == rows else "MORE_RESULTS_AFTER_LIMIT" if end == limit else "NOT_FINISHED"
    reply.batch.more_results = more


def lookup(request, reply):
    reply.read_time.CopyFrom(NOW)
    for key in request.keys:
        reply.missing.add(version=1).entity.key.CopyFrom(key)


def commit(request, reply):
    for _ in request.mutations:
        reply.mutation_results.add(version=1)


def handler(name, answer):
    request_type, reply_type = (getattr(types, name + part).pb() for part in ("Request", "Response"))

    def handle(request, _):
        reply = reply_type()
        # Only the kinds that it makes up have rows.
        if name != "RunQuery" or request.query.kind[0].name.startswith("Rows"):
            answer(request, reply)
        else:
            reply.batch.more_results = "NO_MORE_RESULTS"
        return reply.SerializeToString()

    return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString)


def begin(_, reply):
    reply.transaction = b"transaction"


answers = {"RunQuery": run_query, "Lookup": lookup, "Commit": commit, "BeginTransaction": begin}
answers |= dict.fromkeys(["ReserveIds", "Rollback"], lambda *_: None)
methods = {name: handler(name, answer) for name, answer in answers.items()}
server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("google.datastore.v1.Datastore", methods)])
print(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", flush=True)
server.start()
sys.stdin.read()
