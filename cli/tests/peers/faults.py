"""Runs the tool on the Firestore emulator, through a proxy on loopback that denies some calls.

Usage: faults.py TOOL, with DATASTORE_EMULATOR_HOST set.
"""

import json
import os
import re
import subprocess
import sys
from concurrent import futures

import grpc

emulator = grpc.insecure_channel(os.environ["DATASTORE_EMULATOR_HOST"])
is_denied = lambda method, request: False


class Proxy(grpc.GenericRpcHandler):
    def service(self, call):
        def forward(request, context):
            if is_denied(call.method, request):
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "denied")
            try:
                return emulator.unary_unary(call.method)(request)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.unary_unary_rpc_method_handler(forward)


server = grpc.server(futures.ThreadPoolExecutor(8), handlers=[Proxy()])
port = server.add_insecure_port("127.0.0.1:0")
server.start()


def run(status, *args, lines=""):
    target = ["--project", "faults", "--emulator", f"127.0.0.1:{port}", "--namespace", "t"]
    ran = subprocess.run([sys.argv[1], *target, *args], input=lines, capture_output=True, text=True)
    assert ran.returncode == status, (args, ran)
    return ran.stdout + ran.stderr


def line(kind, name, value):
    return json.dumps({"key": {"path": [{"kind": kind, "name": name}]}, "properties": {"v": value}}) + "\n"


rows = "".join(line("Row", f"row{n:03}", {"integerValue": n}) for n in range(300))
for delete in (["Row"], ["--all-kinds"]):
    is_denied = lambda method, request: False
    run(0, "load", "-", lines=rows)
    is_denied = lambda method, request: method.endswith("Commit")
    assert "Nothing was deleted" in run(5, "delete", "--yes", *delete)
    is_denied = lambda method, request: method.endswith("Commit") and b"row299" in request
    said = run(8, "delete", "--yes", "--max-rate", "100", *delete)
    left = int(run(0, "count", "Row"))
    deleted = int(re.search(r"Deleted (\d+) of", said)[1])
    assert left > 0 and deleted == 300 - left > 0, (left, said)

is_denied = lambda method, request: True
assert "snapshots" not in run(5, "dump")

is_denied = lambda method, request: False
mixed = [{"stringValue": "a"}, {"blobValue": "Yg=="}, {"stringValue": "c"}]
run(0, "load", "-", lines="".join(line("Mixed", f"m{n}", it) for n, it in enumerate(mixed)))
assert "--file" in run(1, "query", "Mixed", "--order", "v")
