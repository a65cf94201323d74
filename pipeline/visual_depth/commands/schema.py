"""Prints the config's JSON schema, with which an editor completes and checks keys."""

import json

from visual_depth.spec.config import Config


def main() -> None:
    schema = Config.model_json_schema()
    del schema["required"]  # The demo's config fills in what a user's file leaves out.
    for section in (schema, *schema["$defs"].values()):
        section["additionalProperties"] = False
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | schema | {"title": "A study of visual-depth"}, indent=2))
