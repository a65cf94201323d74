"""All that the core knows of whoever answers its requests."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from visual_depth.families.flops import ReplyFlops, Trace
from visual_depth.methods.method import Method
from visual_depth.requests import Reply, Request, Turn
from visual_depth.store.identity import Identity


@dataclass(frozen=True)
class Timing:
    """Of one request that runs alone."""

    vision_ms: float
    first_token_ms: float
    """It follows `vision_ms`, and includes the method's own steps."""
    token_ms: float


class Disturbed(Exception):
    """Other work kept a timing from being taken."""


class Backend(Protocol):
    @property
    def layers(self) -> int: ...

    @property
    def identity(self) -> Identity:
        """Stored replies serve only a backend that states the same."""

    def answer(self, requests: Iterable[Request]) -> Iterator[dict[Request, Reply]]:
        """Each distinct request's reply, in waves as they finish. An unsuited method is refused before any work."""

    def flops(self, trace: Trace, new_tokens: int) -> ReplyFlops:
        """What a reply of this length costs when it runs alone."""

    def cache_bytes(self, trace: Trace) -> int:
        """Of the prompt's keys and values."""

    def is_portable(self, method: Method) -> bool:
        """Whether an export has lines that run it without our runtime."""

    def time(self, turn: Turn, methods: Iterable[Method]) -> dict[Method, Timing]:
        """Each setting once: alone, in this order and past every cache. It may raise `Disturbed`."""
