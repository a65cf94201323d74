"""Reads a table's cell as text, a list or images."""

import ast
import base64
import math
import re
from contextlib import suppress
from typing import Any

from visual_depth.data.rows import SourceRow, as_json, parse_json
from visual_depth.errors import InputError

# How JPEG, PNG, GIF, WebP, TIFF, BMP and PDF files begin in base64. A file's name would have a dot.
BASE64_IMAGE = re.compile(
    r"data:(?:image/[\w.+-]+|application/pdf);base64,|(?=(?:/9j/|iVBOR|R0lGO|UklGR|SUkq|TU0A|Qk|JVBER)[^.]{50})"
)
# What loggers write in place of an image.
CUT_OUT = re.compile(r"[\[<_]*(?:redacted|omitted|truncated)(?![^.]*\.\w{3,4}\Z)", re.IGNORECASE)
PYTHON_STRING = re.compile(r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")\s*,?""")
ABOUT_AN_ANSWER = re.compile(r"id$|confidence|^(?:answer|raw|tokens|type)")


def text(cell: Any) -> str:
    if isinstance(cell, list | dict | bytes):
        raise InputError(f"expected text, not a {type(cell).__name__}: {repr(cell)[:60]}")
    return "" if cell is None or (isinstance(cell, float) and math.isnan(cell)) else str(cell).strip()


def first_filled(row: SourceRow, *columns: str) -> Any:
    return next((row[column] for column in columns if row.get(column) not in (None, "", [])), None)


def items(cell: Any) -> list[Any]:
    """Returns the cell as a list, parsing one that is written as JSON or Python. Any other cell is a list of one."""
    if isinstance(cell, str) and re.fullmatch(r"\s*\[.*\]\s*", cell, re.DOTALL):
        with suppress(ValueError):
            return list(parse_json(cell))
        # NumPy prints ['a' 'b'], which Python would read as one string.
        with suppress(ValueError, SyntaxError, TypeError):
            return list(ast.literal_eval(PYTHON_STRING.sub(r"\1,", cell.strip())))
    return cell if isinstance(cell, list) else [cell]


def object_in(cell: Any) -> SourceRow:
    """Returns a cell's JSON object, also one that is stored as a string, as in a CSV file. Other cells give {}."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        with suppress(ValueError):
            cell = parse_json(cell)
    return cell if isinstance(cell, dict) else {}


def texts(cell: Any) -> tuple[str, ...]:
    """Returns a cell's accepted answers. In a string, only quoted texts make several: [2013, 2016] is one answer."""
    several = not isinstance(cell, str) or re.match(r"\s*\[\s*['\"\]]", cell)
    several = several or re.match(r"""\s*\[\s*\{\s*['"]answer""", cell)
    answers = items(cell) if several else [cell]
    if any(isinstance(each, dict) and not _answer_key(each) for each in answers):
        return (as_json(cell),)  # The object is itself the answer.
    return tuple(filter(None, (text(each[_answer_key(each)] if isinstance(each, dict) else each) for each in answers)))


def _answer_key(item: dict[str, Any]) -> str | None:
    """Returns the key of an answer object's text, or None if the object holds more than metadata beside it.

    VQAv2's answers and Karpathy's captions are such objects, with little but ids and tokens beside the text.
    """
    key = next((name for name in ("answer", "caption", "raw", "text") if name in item), None)
    return key if all(name == key or ABOUT_AN_ANSWER.search(name) for name in item) else None


def images(cell: Any) -> list[bytes | str]:
    """Returns each image of a cell: its bytes if the table holds them, or else the name that the table gives."""
    return [image for image in map(_image, items(cell)) if image]


def _image(item: Any) -> bytes | str:
    if isinstance(item, dict):  # as `datasets` stores an image
        item = item.get("bytes") or item.get("path")
    if isinstance(item, bytes):
        return item
    name = text(item)
    if name.startswith("@@@langfuseMedia"):
        raise InputError("the logger cut the image out, and left a Langfuse reference; export the log with its media")
    prefix = BASE64_IMAGE.match(name)
    if not prefix and not CUT_OUT.match(name):
        return name
    digits = "".join(name[prefix.end() :].split()).rstrip("=") if prefix else ""
    with suppress(ValueError):  # Google's clients write the alphabet for URLs.
        if data := base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True):
            return data
    shown = name if len(name) <= 90 else f"{name[:30]}...{name[-50:]}"
    raise InputError(
        f"the logger cut the image out, or it is not valid base64: {shown!r}. Log images whole, or give their paths"
    )
