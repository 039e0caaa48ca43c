"""Has Google's Python client read two projects, which must hold the same. Usage: compare.py FROM TO KIND..."""

import sys

from google.cloud import datastore
from google.cloud.datastore import helpers


def without_project(message, project):
    for field, value in message.ListFields():
        if field.name == "project_id":
            assert value == project, f"a key in {project} points to {value}"
            message.project_id = ""
        elif field.name == "properties":
            for member in value.values():
                without_project(member, project)
        elif field.message_type:
            for member in value if field.is_repeated else [value]:
                without_project(member, project)
    return message


def read(project, kind):
    """As bytes, so that flags and meanings count, and NaN equals itself."""
    entities = datastore.Client(project=project).query(kind=kind).fetch()
    messages = [without_project(helpers.entity_to_protobuf(entity)._pb, project) for entity in entities]
    return [message.SerializeToString(deterministic=True) for message in messages]


source, target, *kinds = sys.argv[1:]
for kind in kinds:
    original = read(source, kind)
    assert original and read(target, kind) == original, kind
    print(f"{kind}: {len(original)} entities are equal")
