"""The dump and the load that a user of Google's Python client would write.

Usage: with_python.py dump KIND FILE, or with_python.py load FILE
"""

import itertools
import json
import sys

from google.cloud import datastore
from google.cloud.datastore import helpers
from google.cloud.datastore_v1.types import Entity
from google.protobuf import json_format

client = datastore.Client(project="bench")

if sys.argv[1] == "dump":
    with open(sys.argv[3], "w") as file:
        for entity in client.query(kind=sys.argv[2]).fetch():
            print(json.dumps(json_format.MessageToDict(helpers.entity_to_protobuf(entity)._pb)), file=file)
else:
    with open(sys.argv[2]) as file:
        entities = (helpers.entity_from_protobuf(json_format.Parse(line, Entity.pb()())) for line in file)
        while batch := list(itertools.islice(entities, 500)):
            client.put_multi(batch)
