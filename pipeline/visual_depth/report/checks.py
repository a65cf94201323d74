"""What the jobs noted in their files' footers: the lengths of prompts and replies, and warnings."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from visual_depth.store.parquet import Footer


@dataclass(frozen=True)
class Note:
    model: str
    dataset: str
    stages: list[str]
    text: str


def lengths(scores: Mapping[Path, Footer]) -> list[Note]:
    return _notes({path: [footer.provenance.get("lengths")] for path, footer in scores.items()})


def warnings(scores: Mapping[Path, Footer]) -> list[Note]:
    return _notes({path: footer.provenance.get("warnings", []) for path, footer in scores.items()})


def _notes(texts: Mapping[Path, list[str | None]]) -> list[Note]:
    """Stages that say the same share a note."""
    stages = defaultdict(list)
    for path, said in texts.items():
        for text in filter(None, said):
            stages[path.parent.name, path.stem, text].append(path.parent.parent.name)
    notes = (Note(model, dataset, names, text) for (model, dataset, text), names in stages.items())
    return sorted(notes, key=lambda note: (note.model, note.dataset))
