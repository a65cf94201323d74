"""Turning a request into the body of a chat completion, and the server's answer into a reply."""

import os
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import replace
from io import BytesIO
from typing import Any

from PIL import ExifTags, Image, ImageChops

from visual_depth.data.images import open_image, upright_rgb
from visual_depth.errors import InputError, quoted
from visual_depth.families.family import OnServer, Pictures
from visual_depth.families.flops import Bill, Trace
from visual_depth.methods.method import Call
from visual_depth.requests import Greedy, Letter, Reply, Request, Turn
from visual_depth.scoring.answers import parse_option

# A server cannot be made to start its reply, so it gets room to write a sentence around the letter.
LETTER_TOKENS = 256
JPEG_QUALITY = 95
UNKNOWN_TOKEN = -1
MARK_BLOCKS, MARK_SIDE, MARK_LEVELS = 2, 32, 8


class BadReply(InputError):
    """An error that says that the server answered, but with nothing that may be stored or scored."""


def longest(request: Request) -> int:
    return request.strategy.max_new_tokens if isinstance(request.strategy, Greedy) else LETTER_TOKENS


def images_of(request: Request) -> list[bytes]:
    """Returns a request's images as JPEG or PNG files, after the setting's steps. An unchanged file stays as it is."""
    given, steps = request.turn.images, request.method.image_steps()
    if not steps:
        return [
            image if isinstance(image, bytes) and _is_plain(image) else _encoded(_opened(image), image)
            for image in given
        ]
    pictures = Pictures(list(map(_opened, given)), {})
    for step in steps:
        pictures = step(pictures, OnServer(), None)
    return list(map(_encoded, pictures.images, given))


def marked(turn: Turn) -> Turn:
    """Returns the turn with a faint, random mark in a corner of each image, so that no cache of a server's knows it."""

    def with_mark(given: bytes | Image.Image) -> bytes:
        image, levels = _opened(given), bytes(byte % MARK_LEVELS for byte in os.urandom(3 * MARK_BLOCKS**2))
        width, height = (min(side, max(MARK_SIDE, side // MARK_SIDE)) for side in image.size)
        corner = image.crop((0, 0, width, height))
        mark = Image.frombytes("RGB", (MARK_BLOCKS,) * 2, levels).resize(corner.size, Image.Resampling.NEAREST)
        image.paste(ImageChops.difference(corner, mark))
        return _encoded(image, given)

    return replace(turn, images=tuple(map(with_mark, turn.images)))


def _opened(image: bytes | Image.Image) -> Image.Image:
    return open_image(image) if isinstance(image, bytes) else upright_rgb(image)


def _is_plain(file: bytes) -> bool:
    """Returns whether a file is an upright, opaque RGB JPEG or PNG. Servers differ in what they make of any other."""
    try:
        image = Image.open(BytesIO(file), formats=("JPEG", "PNG"))
        tags = image.getexif() if "exif" in image.info else {}
        return image.mode == "RGB" and not image.has_transparency_data and tags.get(ExifTags.Base.Orientation, 1) == 1
    except (OSError, SyntaxError, ValueError):
        return False


def _is_jpeg(image: object) -> bool:
    return isinstance(image, bytes) and image.startswith(b"\xff\xd8")


def _encoded(image: Image.Image, original: object) -> bytes:
    image.save(file := BytesIO(), "JPEG" if _is_jpeg(original) else "PNG", quality=JPEG_QUALITY, compress_level=1)
    return file.getvalue()


def split_fields(call: Call, limit: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a request's fields beside its messages, and those of each image."""
    fields = {"model": call.source, "temperature": 0, "max_tokens": limit, "logprobs": True, "top_logprobs": 1}
    fields |= call.body
    if fields["max_tokens"] is None:  # Reasoning models know the limit by another name.
        fields["max_completion_tokens"] = limit
    if not fields["logprobs"]:
        fields["top_logprobs"] = None
    of_images = {"detail": fields.pop("detail", None), **(fields.pop("image_url", None) or {})}  # type: ignore[dict-item]
    own, each = ({key: value for key, value in part.items() if value is not None} for part in (fields, of_images))
    return own, each


def body_of(request: Request, call: Call, images: list[bytes]) -> dict[str, Any]:
    turn, (fields, of_images) = request.turn, split_fields(call, longest(request))
    urls = (f"data:image/{'jpeg' if _is_jpeg(each) else 'png'};base64,{b64encode(each).decode()}" for each in images)

    def content(parts: tuple[str | None, ...]) -> object:
        if None not in parts or not images:
            return "\n".join(filter(None, parts))
        return [
            {"type": "image_url", "image_url": {"url": next(urls), **of_images}}
            if part is None
            else {"type": "text", "text": part}
            for part in parts
            if part != ""
        ]

    return fields | {"messages": [{"role": role, "content": content(parts)} for role, parts in turn.chat]}


def usage_of(answer: Any) -> tuple[int, int]:
    """Returns the numbers of the prompt's tokens and the reply's, from a server's answer."""
    try:
        return int(answer["usage"]["prompt_tokens"]), int(answer["usage"]["completion_tokens"])
    except (TypeError, KeyError, ValueError):
        raise BadReply(
            f"its answer has no counts of tokens, which alone show that a setting works: {_shown(answer)}"
        ) from None


def reply_of(answer: Any, request: Request, bill: Bill) -> Reply:
    try:
        choice = answer["choices"][0]
        message, reason = choice["message"], choice.get("finish_reason")
        text, tokens = (message.get("content") or "").strip(), (choice.get("logprobs") or {}).get("content") or []
        log_probabilities = [float(token["logprob"]) for token in tokens]
    except (TypeError, LookupError, AttributeError, ValueError):
        raise BadReply(f"its answer is no chat completion: {_shown(answer)}") from None
    if message.get("refusal") or reason not in ("stop", "length"):
        raise BadReply(f"it refused, or broke off: {_shown(message.get('refusal') or f'finish_reason {reason}')}")
    if not text:
        raise BadReply(
            "its reply is empty" + ", since it ran out of tokens; raise `max_new_tokens`" * (reason == "length")
        )
    # A reply that was cut off is known by its length.
    count = longest(request) if reason == "length" else min(max(bill.output_tokens - 1, 1), longest(request) - 1)
    ids = [*(token.get("id", UNKNOWN_TOKEN) for token in tokens), *[UNKNOWN_TOKEN] * count][:count]
    reply = Reply([ids], [text], None, None, Trace([], [], bill=bill), log_probabilities=log_probabilities)
    if isinstance(request.strategy, Letter):
        letter, _ = parse_option(text, 26) or ("?", "")
        is_option = letter in request.strategy.letters
        return replace(reply, texts=[letter if is_option else text], letter_mass=float(is_option))
    return reply


def _shown(answer: object) -> str:
    return quoted(str(answer["error"] if isinstance(answer, Mapping) and "error" in answer else answer))
