"""A cascade is answered above any backend, from the replies of its two settings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from visual_depth.backends.backend import Timing
from visual_depth.errors import InputError
from visual_depth.methods.cuts import Cut
from visual_depth.requests import Reply, Request

Replies = Mapping[Request, Reply]


def passes_of(request: Request, layers: int) -> list[Request]:
    """Returns every request that a backend may be asked for this one: itself, or a cascade's two passes."""
    if not (passes := request.method.passes):
        return [request]
    first = replace(request, method=passes.first, needs_log_probabilities=True)
    return [first, replace(request, method=passes.second or Cut(layers))]


def reply_to(request: Request, replies: Replies, layers: int) -> Reply | None:
    """Returns a request's reply from the `replies` of its passes, or None if it needs a second pass that they lack."""
    first, *second = passes_of(request, layers)
    reply = replies[first]
    if not (passes := request.method.passes):
        return reply
    if reply.log_probabilities is None:
        raise InputError(f"{request.method.label} needs a greedy reply with its log-probabilities")
    if reply.log_probabilities and passes.is_sure(reply.log_probabilities):
        return reply
    again = replies.get(second[0])
    return again and replace(again, trace=again.trace and replace(again.trace, earlier=reply.trace))


def answered(
    answer: Callable[[list[Request]], Iterable[Replies]], requests: Sequence[Request], layers: int
) -> list[Reply]:
    """Returns the replies to the requests, in order. It asks for a second pass only where the first was unsure."""
    replies: dict[Request, Reply] = {}
    for batch in answer([passes_of(request, layers)[0] for request in requests]):
        replies |= batch
    if unsure := [passes_of(each, layers)[1] for each in requests if not reply_to(each, replies, layers)]:
        for batch in answer(unsure):
            replies |= batch
    return [reply for request in requests if (reply := reply_to(request, replies, layers))]


def timed_passes(time_pass: Callable[[Request], Timing], request: Request, layers: int) -> Timing:
    """Times a request as it is deployed, so a cascade's second pass counts only where the first was unsure."""
    passes: list[Timing] = []

    def answer(requests: list[Request]) -> Iterable[Replies]:
        passes.extend(map(time_pass, requests))
        return [{requests[0]: passes[-1].reply}]

    (reply,) = answered(answer, [request], layers)
    return Timing(reply, *(sum(getattr(each, part) for each in passes) for part in ("ms", "vision_ms", "decode_ms")))
