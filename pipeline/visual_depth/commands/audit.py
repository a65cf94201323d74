"""Lists every stored file with its state."""

import json
from collections import Counter
from pathlib import Path

from tabulate import tabulate
from tqdm import tqdm

from visual_depth.errors import InputError
from visual_depth.store.audit import Audit, Finding

HEADERS = ("state", "file", "stage", "rows", "size", "made with", "reason")


def main(results: Path, as_json: bool) -> int:
    if not results.is_dir():
        raise InputError(f"{results} is not a folder")
    findings = Audit(results).everything()
    if not findings:
        raise InputError(f"{results} holds no stored files")
    states = Counter(finding.state for finding in findings)
    if as_json:
        print(json.dumps([vars(finding) for finding in findings], indent=2))
    else:
        # Whatever needs attention comes last, where it stays on the screen.
        in_order = sorted(findings, key=lambda finding: finding.state != "sound")
        print(tabulate(map(_line, in_order), HEADERS, disable_numparse=True))
        print(f"\n{len(findings)} files:", ", ".join(f"{count} {state}" for state, count in states.items()))
    return 1 if states["damaged"] else 0


def _line(finding: Finding) -> tuple[object, ...]:
    models = finding.provenance.get("models", {})
    made_with = [
        " ".join(filter(None, [name, (model["revision"] or "")[:7], model.get("dtype"), model.get("device")]))
        for name, model in models.items()
    ]
    origin = made_with[0] if len(models) == 1 else f"{len(models)} models" if models else ""
    size = tqdm.format_sizeof(finding.bytes, "B")
    return finding.state, finding.path, finding.stage, finding.rows, size, origin, finding.reason
