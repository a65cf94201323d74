"""Prints the config's JSON schema, with which an editor completes and checks keys."""

from visual_depth.spec.config import json_schema


def main() -> None:
    print(json_schema())
