"""Finds out by a real request whether a server serves a model, which dialect it speaks, and how to know it again."""

import json
import logging
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from visual_depth.backends.server import uploads, wire
from visual_depth.backends.server.client import Client
from visual_depth.backends.server.faults import Fault
from visual_depth.data.images import pattern
from visual_depth.errors import InputError, nearest
from visual_depth.files import atomic, cache_folder, digest_of
from visual_depth.methods.method import Call, Method
from visual_depth.requests import Failure, Greedy, Request, Turn

PROMPT = "Describe the image."
# Flat, so that it costs little, and wide, so that a limit on images shows in its tokens.
SIZE = (2048, 256)
# Some routers take no lower limit than the first. A reasoning model may refuse any that it cannot finish in.
LIMITS = (16, 2048)

logger = logging.getLogger(__name__)


def identified(client: Client, call: Call, revision: str | None) -> dict[str, Any]:
    """Returns a server's entry in a model's identity.

    Its listing shows no projector or limit on images, so the fingerprint also has an image's count of tokens.
    """
    about = client.to(call).describe(call.source)
    listed = [call.server, about.weights, about.setup, call.body, revision]
    memo = cache_folder() / f"server-{digest_of([listed, about.process])}.json"
    if about.process and memo.exists():
        probed, habits = json.loads(memo.read_bytes())
    else:
        try:
            probed, habits = _probed(client, call)
        except Fault as fault:
            meant = about.other_models and nearest(call.source, about.other_models)
            listing = f". It does not list '{call.source}'; the nearest of its models is '{meant}'" * bool(meant)
            raise InputError(f"{fault}{listing}") from None
        if about.process:
            with suppress(OSError), atomic(memo) as draft:  # A read-only home only costs a request.
                draft.write_text(json.dumps([probed, habits]))
    if about.other_models:
        logger.warning("%s is not among that server's listed models, but it answers, as '%s'", call.server, probed[0])
    known = {"software": about.software, "weights": about.weights, "prices": call.prices and dict(call.prices)}
    return known | {"fingerprint": digest_of([listed, probed])} | habits


def _probed(client: Client, call: Call) -> tuple[list[Any], dict[str, Any]]:
    """Returns the name and the count of tokens that a server answers with, and how it differs from most servers."""
    refused, (limit, *higher) = list[str](), LIMITS
    while True:
        try:
            answer = ask(client, call, refused, limit)
            break
        except Fault as fault:
            named = [name for name in wire.REFUSABLE if name in fault.said and name not in (*refused, *call.body)]
            if named and fault.status in (400, 403, 422) and (fault.is_about_a_field or "logprobs" in named):
                refused.append(named[0])
            elif fault.failure is Failure.REJECTED and higher:
                limit = higher.pop(0)
            else:
                raise
    tokens = wire.usage_of(answer).prompt
    habits: dict[str, Any] = {"refuses": refused} if refused else {}
    with suppress(Fault):  # Some take no request without an image.
        if tokens <= wire.usage_of(ask(client, call, refused, limit, with_image=False)).prompt:
            habits["counts_no_image_tokens"] = True
    # A router's providers each count in their own way.
    return [answer.get("model"), None if client.to(call).is_routed else tokens], habits


def ask(client: Client, call: Call, refused: Collection[str], limit: int = LIMITS[-1], with_image: bool = True) -> Any:
    """Returns the answer to a request that any vision model can answer, or raises a `Fault`."""
    request = Request(Turn((pattern(*SIZE),) * with_image, PROMPT), Method(), Greedy(limit))
    images = uploads.images_of(request, ())
    return client.send(call, wire.body_of(request, call, images, refused), images, is_typical=False)[0]
