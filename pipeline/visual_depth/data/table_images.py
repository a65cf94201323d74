"""Finding the images that a row of a user's table holds or names."""

import re
from contextlib import suppress
from pathlib import Path

from visual_depth.config.entries import Dataset
from visual_depth.data import cells
from visual_depth.data.columns import Columns, image_columns
from visual_depth.data.image_refs import ImageRef, find_file, image_file
from visual_depth.data.origins import local_path
from visual_depth.data.records import TableRow
from visual_depth.data.rows import Table, column_name
from visual_depth.errors import InputError, nearest

# {image_id}, or {image_id:012} for a number that is padded with zeros.
FIELD = re.compile(r"\{([^{}:]+)(?::0?(\d{1,2})d?)?\}")


class TableImages:
    def __init__(self, table: Table, columns: Columns, dataset: Dataset) -> None:
        self._table = table
        self._stated = columns["image"] if "image" in dataset.columns else None
        self._taken = {name for role, names in columns.used.items() if role != "image" for name in names}
        self._by_index: dict[str, tuple[ImageRef, ...]] | None = None
        self.fields = [column_name(name) for name, _ in FIELD.findall(dataset.images or "")]
        """The columns that the config's pattern is filled from."""
        self._pattern = dataset.images if self.fields else None
        self._folder = _folder(dataset.images) if dataset.images and not self.fields else None
        for name in self.fields:
            if columns.headers and name not in columns.headers:
                meant = nearest(name, columns.headers)
                raise InputError(f"images: {table.name} has no column '{name}'; the nearest is '{meant}'")

    def of(self, row: TableRow) -> tuple[ImageRef, ...]:
        if not self._pattern:
            columns = self._stated or image_columns([name for name in row.cells if name not in self._taken])
            return row.images(*columns, named=lambda name: self._named(row, name))

        def filled(field: re.Match[str]) -> str:
            return cells.text(row.required(column_name(field[1]))).zfill(int(field[2] or 0))

        return (image_file(Path.cwd(), FIELD.sub(filled, self._pattern)),)

    def _named(self, row: TableRow, name: str) -> tuple[ImageRef, ...]:
        folder = self._folder or row.folder
        if path := find_file(folder, name):
            return (path,)
        if "index" in row.cells and (shared := self._embedded_at(name)):
            return shared
        try:
            return tuple(image_file(folder, part.strip()) for part in re.split(r"[;|\n]", name) if part.strip())
        except InputError as error:
            if self._folder or "://" in name:
                raise
            raise InputError(f"{error}; `images:` in the config names another folder") from None

    def _embedded_at(self, index: str) -> tuple[ImageRef, ...]:
        """VLMEvalKit stores a repeated image once; the other rows give the `index` of the row that has it."""
        if self._by_index is None:
            self._by_index = {}
            for number, fields in self._table.rows():
                if isinstance(fields, dict):
                    row = TableRow(self._table, number, number, fields)
                    with suppress(InputError):  # reported when that row's turn comes
                        self._by_index[row.text("index")] = row.images("image", named=lambda _: ())
        return self._by_index.get(index, ())


def _folder(given: str) -> Path:
    try:
        folder = local_path(given)
    except InputError as error:
        raise InputError(f"images: {error}; as for `source`, a relative path starts at the working folder") from None
    if not folder.is_dir():
        raise InputError(f"images: {folder} is not a folder")
    return folder
