"""Finds the coordinates of boxes and points in a reply, and rescales them. An export's `run.py` copies this code."""

import re


def coordinates_in(text: str) -> list[list[tuple[str, int, int]]]:
    """Returns the numbers of each box and point, each as its axis (x, y, w or h) and its start and end in the text."""
    number = r"-?\d{1,5}(?:\.\d+)?"
    pair = rf"""\s*"?({number})"?\s*,\s*"?({number})"?\s*"""
    names = r"[xy][0-2]?|[xy]_?m(?:in|ax)|left|right|top|bottom|width|height|w|h"
    tokens = re.finditer(
        rf"""[\[(]{pair}(?:(?:,|\),\s*\(){pair})?[\])]|\b({names})["']?\s*[:=]\s*["']?({number})\b"""
        r"""|\b(\w+)["']\s*:|[{}<>]""",
        text,
        re.IGNORECASE,
    )
    axes = {"l": "x", "r": "x", "t": "y", "b": "y"}
    found, named, key = [], dict[str, tuple[str, int, int]](), ""
    for token in [*tokens, None]:
        name = token and token[5] and token[5].lower()
        if not token or token[0] in "{}<>" or name in named:
            if "".join(sorted(axis for axis, _, _ in named.values())) in ("xy", "xxyy", "hwxy"):
                found.append(list(named.values()))
            named, key = {}, ""
        if token and name:
            named[name] = (axes.get(name[0], name[0]), *token.span(6))
        elif token and token[7]:
            key = token[7].lower()
        elif token and token[1] and re.search(r"^$|box|point|coord|position|location|cent|click|region|rect", key):
            order = "yxyx" if key == "box_2d" else "xyxy"  # Gemini and Gemma write that one with y first.
            found.append([(axis, *token.span(group)) for group, axis in enumerate(order, 1) if token[group]])
    return found


def rescaled(text: str, scale: float) -> str:
    """Returns the text with each coordinate in the pixels of an image that the model was shown at this scale."""
    numbers = sorted((start, end) for region in coordinates_in(text) for _, start, end in region) if scale != 1 else []
    for start, end in reversed(numbers):
        decimals = len(text[start:end].partition(".")[2])
        text = f"{text[:start]}{float(text[start:end]) / scale:.{decimals}f}{text[end:]}"
    return text
