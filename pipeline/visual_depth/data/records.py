"""Defines what a format's reader returns: records, whose images are named but not loaded, and a survey of them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from visual_depth.data import cells
from visual_depth.data.image_refs import ImageRef, content_keys, embedded, image_file
from visual_depth.data.rows import SourceRow, Table
from visual_depth.errors import Faults, InputError, quoted
from visual_depth.names import Task
from visual_depth.requests import Messages


@dataclass(frozen=True, slots=True)
class Record:
    id: str
    where: str
    """The file and the row that the record came from, for messages."""
    images: tuple[ImageRef, ...]
    question: str = ""
    choices: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()
    """The accepted answers or, with `choices`, the right option's letter."""
    captions: tuple[str, ...] = ()
    subset: str = ""
    group: str = ""
    """A key shared by records that are sampled together: a benchmark's that are scored so, or a document's fields."""
    doc: str = ""
    """A benchmark's row without its image, as JSON."""
    system: str | None = None
    messages: Messages = ()
    max_new_tokens: int | None = None
    request: tuple[str, ...] = ()
    """A logged request as JSON, in pieces."""
    logged_reply: str = ""
    """The reply in a request log. It is not a truth, but shows what kind of reply is wanted."""
    field: str = ""
    """The field of a document that it asks for."""


@dataclass(frozen=True)
class Part:
    """The records of one split, and the local files that list them."""

    records: list[Record]
    files: list[Path]


@dataclass(frozen=True)
class Reading:
    """A summary of how a user's table was interpreted."""

    used: dict[str, list[str]] = field(default_factory=dict)
    """The headers that serve each role."""
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    system: str | None = None
    """The system prompt of the table's chats, if they all have the same one."""
    has_requests: bool = False


@dataclass(frozen=True)
class Listing:
    evaluation: Part
    training: Callable[[], Part] = lambda: Part([], [])
    """A function that reads the training split when it is needed. A source without one gives an empty part."""
    reading: Reading = field(default_factory=Reading)
    completed: Callable[[Record], Record] = lambda record: record
    """A function that adds to a sampled record what would be too slow to compute for every row."""


@dataclass(frozen=True)
class TableRow:
    table: Table
    number: int
    position: int
    """The row's number, from 1, among the rows of all the tables that are read together.

    Titles and empty rows do not count.
    """
    cells: SourceRow

    @property
    def where(self) -> str:
        return f"{self.table.name}, row {self.number}"

    def required(self, column: str) -> Any:
        if (cell := cells.first_filled(self.cells, column)) is None:
            raise InputError(f"`{column}` is {'empty' if column in self.cells else 'missing'}")
        return cell

    def text(self, *columns: str) -> str:
        """Returns the text of the first of these columns that is filled."""
        return cells.text(cells.first_filled(self.cells, *columns))

    def images(self, *columns: str, named: Callable[[str], Iterable[ImageRef]] | None = None) -> tuple[ImageRef, ...]:
        """Returns the images in these columns.

        `named` finds those that a cell only names; by default they are files beside the table.
        """
        found: list[ImageRef] = []
        for column in columns:
            for image in cells.images(self.cells.get(column)):
                if isinstance(image, bytes):
                    found.append(embedded(image, self.table, self.number, column))
                else:
                    found.extend(named(image) if named else [image_file(self.folder, image)])
        return tuple(found)

    @property
    def folder(self) -> Path:
        return self.table.file.parent if self.table.file else Path()


def read_part(tables: Iterable[Table], parse: Callable[[TableRow], Record | None]) -> Part:
    """Returns one record for each row, or raises one error that lists every bad row."""
    tables = list(tables)
    with Faults() as faults:
        return Part(good_records(tables, parse, faults), [table.file for table in tables if table.file])


def good_records(tables: list[Table], parse: Callable[[TableRow], Record | None], faults: Faults) -> list[Record]:
    records: dict[str, Record] = {}
    for table in tables:
        for number, row in table.rows():
            with faults.at(f"{table.name}, row {number}"):
                if isinstance(row, InputError):
                    raise row
                record = parse(TableRow(table, number, len(records) + 1, row))
                if record and (first := records.setdefault(record.id, record)) is not record:
                    raise InputError(f"the id {quoted(record.id)} is already that of {first.where}")
    return list(records.values())


@dataclass(frozen=True)
class Survey:
    task: Task
    evaluation: int
    """The number of evaluation samples. For a Hub source with `size` or `limit`, all three counts are upper bounds."""
    training: int
    images: int
    """The number of distinct images among the evaluation samples, which is the amount of evidence that they give."""
    files: list[Path]
    """The local files that the evaluation samples depend on."""
    training_files: list[Path]
    hub: bool
    max_new_tokens: int
    """The default limit on a reply's length, which the config may override."""
    template: str | None = None
    """The default template, which is None if the config gives a `prompt` or a `template`."""
    remarks: list[str] = field(default_factory=list)
    reading: Reading = field(default_factory=Reading)
    self_contained: bool = False
    """Whether the dataset's tables hold all its images, so that no other file can change this survey."""
    has_pdfs: bool = False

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


def distinct_images(records: list[Record]) -> int:
    """Counts the distinct sets of images by their content. A benchmark's group counts as its first row's images.

    Records with no image are not counted. If some records have a truth, neither are those that have none.
    """
    scored = [record for record in records if record.answers] or records
    first_of_group: dict[str, tuple[ImageRef, ...]] = {}
    shown = {
        first_of_group.setdefault(record.group, record.images) if record.group else record.images
        for record in scored
        if record.images
    }
    keys = content_keys(image for images in shown for image in images)
    return len({tuple(keys[image] for image in images) for images in shown})


def remarks_on(records: list[Record], task: Task) -> Iterator[str]:
    """Yields notes on what a user might not expect of these evaluation samples."""
    if task == "benchmark":
        return
    counts = {
        "no truth, and can only be compared with base's own replies": sum(not record.answers for record in records),
        "no image": sum(not record.images for record in records),
        "no options, and will be asked for a short answer": sum(task == "choice" and not r.choices for r in records),
    }
    for lack, count in counts.items():
        if count:
            yield f"{count:,} of {len(records):,} samples {'has' if count == 1 else 'have'} {lack}"
    answers = (answer for record in records for answer in record.answers)
    lengths = [min(len(answer.split()) for answer in record.answers) for record in records if record.answers]
    # In a script without spaces, a whole caption would count as one word.
    if task == "caption" and lengths and median(lengths) == 1 and all(each.isascii() for each in answers):
        yield "references of one word look like answers; to ask for them, give `task: short` and a question as `prompt`"
