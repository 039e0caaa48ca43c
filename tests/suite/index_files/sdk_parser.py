"""Reads a JSON list of index files, and prints what the Cloud SDK's parser makes of each.

That is a sorted list of indexes, or null for a file that it refuses. The SDK is only imported.
"""

import json
import os
import shutil
import sys
from pathlib import Path

sdk = Path(os.environ.get("CLOUDSDK_ROOT_DIR") or Path(shutil.which("gcloud")).resolve().parents[1])
sys.path[:0] = [str(sdk / "lib"), str(sdk / "lib/third_party")]
sys.dont_write_bytecode = True

from googlecloudsdk.appengine.datastore.datastore_index import ParseIndexDefinitions


def parse(text):
    try:
        file = ParseIndexDefinitions(text)
    except Exception:
        return None
    indexes = [
        [
            index.kind,
            index.ancestor,
            [
                [it.name, it.direction == "desc", it.mode, it.vectorConfig and it.vectorConfig.dimension]
                for it in index.properties or []
            ],
        ]
        for index in (file and file.indexes) or []
    ]
    return sorted(indexes, key=repr)


json.dump([parse(text) for text in json.load(sys.stdin.buffer)], sys.stdout)
