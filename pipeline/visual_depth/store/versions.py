"""Each rule's version. Raise one when its results change: what it made, and all that follows, is rebuilt."""

from collections.abc import Mapping
from typing import Any

RULE_VERSIONS = {
    "model": 1,
    "samples": 1,
    "vision": 1,
    "self_check": 2,
    "replies": 1,  # The engine's. Raise the generating rules' with it.
    "activations": 1,
    "geometry": 1,
    "truncation": 1,
    "substitution": 1,
    "reasoning": 1,
    "teacher": 1,
    "distil": 1,
    "recovery": 1,
    "decoding": 1,
    "pruning": 1,
    "cost": 1,
    "calibration": 1,
    "methods": 1,
    "method_costs": 1,
    "score": 2,
    "tables": 2,
    "recommendation": 2,
    "best_setting": 1,
    "claims": 2,
    "figure": 2,
    "report": 2,
}
# These caches have their version in their files' names. An older file is never read, so nothing need remake it.
NAMED_BY_VERSION = ("vision", "self_check")


def is_superseded(provenance: Mapping[str, Any]) -> bool:
    return bool(provenance["stage_version"] != RULE_VERSIONS[provenance["stage"]])


def known_fault(provenance: Mapping[str, Any]) -> str | None:
    """Why a result cannot be trusted although its rule's version stands, since only some settings were affected."""
    loading = provenance["settings"].get("loading", {})
    if loading.get("dtype") == "float16" and "engine_version" not in provenance and provenance["stage"] != "replies":
        return "it was made in float16 by a release that did not notice an overflow"
    return None
