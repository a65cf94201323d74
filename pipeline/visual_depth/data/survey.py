"""What is known of a dataset before its samples are stored."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from visual_depth.data.records import Reading, Record
from visual_depth.names import Task

LONG_ANSWER_WORDS = 8


@dataclass(frozen=True)
class Survey:
    task: Task
    evaluation: int
    """Samples after the draw. For a Hub source with `size` or `limit`, both counts are upper bounds."""
    training: int
    files: list[Path]
    """The local files that the evaluation samples depend on."""
    training_files: list[Path]
    hub: bool
    max_new_tokens: int
    """Unless the config says otherwise."""
    remarks: list[str] = field(default_factory=list)
    reading: Reading = field(default_factory=Reading)
    self_contained: bool = False
    """Its tables hold all its images, so nothing else can change what it says."""

    def describe(self, name: str) -> str:
        at_most = "at most " * self.hub
        lines = [
            f"Dataset '{name}': task {self.task}, {at_most}{self.evaluation:,} evaluation and "
            f"{self.training:,} training samples."
        ]
        if used := self.reading.used:
            roles = (role if names == [role] else f"{role} from {', '.join(names)}" for role, names in used.items())
            lines += [
                f"Columns used: {'; '.join(roles)}.",
                f"Columns ignored: {', '.join(self.reading.ignored) or 'none'}.",
            ]
        if self.reading.system:
            lines.append(f"Its chats have the system prompt {self.reading.system!r}.")
        return "\n  ".join(lines + [f"Note: {note}." for note in (*self.reading.notes, *self.remarks)])


def remarks_on(records: list[Record], task: Task) -> Iterator[str]:
    """What a user might not expect of these evaluation samples."""
    if task == "benchmark":
        return
    counts = {
        "no truth, and can only be compared with the uncut model": sum(not record.answers for record in records),
        "no image": sum(not record.images for record in records),
        "no options, and will be asked for a short answer": sum(task == "choice" and not r.choices for r in records),
    }
    for lack, count in counts.items():
        if count:
            yield f"{count:,} of {len(records):,} samples {'has' if count == 1 else 'have'} {lack}"
    answers = (answer for record in records for answer in record.answers)
    lengths = [min(len(answer.split()) for answer in record.answers) for record in records if record.answers]
    if task == "short" and lengths and median(lengths) >= LONG_ANSWER_WORDS:
        yield f"answers of {median(lengths):.0f} words will seldom match exactly; `task: open` suits them"
    # In a script without spaces, a whole caption would count as one word.
    if task == "caption" and lengths and median(lengths) == 1 and all(each.isascii() for each in answers):
        yield "references of one word look like answers; to ask for them, give `task: short` and a question as `prompt`"
