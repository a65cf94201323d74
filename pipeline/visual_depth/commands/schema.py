"""Prints the config's JSON schema, with which an editor completes and checks keys."""

from visual_depth.config.files import json_schema


def main() -> None:
    print(json_schema())
