"""The interface between the core and whatever answers its requests."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from visual_depth.errors import InputError
from visual_depth.families.flops import Trace
from visual_depth.methods.method import Method
from visual_depth.requests import Reply, Request
from visual_depth.store.identity import Identity

# The key among a reply's costs that is true if its server leaves the images out of its count of tokens.
UNCOUNTED_IMAGES = "uncounted_images"


@dataclass(frozen=True)
class Timing:
    """The time of one whole reply from its encoded images to its text."""

    reply: Reply
    ms: float
    vision_ms: float = 0
    """The milliseconds that the vision tower took, where that can be seen."""
    decode_ms: float = 0
    """The milliseconds that followed the first token, where that can be seen."""
    threads: int = 0
    """The threads that a local model ran on, which are fewer while other work holds some cores."""


class Disturbed(InputError):
    """Other work kept a timing from being taken."""


class Backend(Protocol):
    """A model, local or served, that answers requests, and says what each reply costs."""

    on_progress: Callable[[float], object]
    """A callback that is told of each reply, or part of one, and of each round of timing."""

    in_flight: int
    """The load under which its throughput is measured."""

    @property
    def layers(self) -> int:
        """The number of the decoder's layers, or 0 if they are out of reach."""

    @property
    def identity(self) -> Identity:
        """All that its replies depend on. Stored replies serve only a backend that states the same."""

    def prepare(self, methods: Iterable[Method]) -> None:
        """Refuses the settings that it cannot run. Call it before asking anything else about them."""

    def answer(self, requests: Iterable[Request]) -> Iterator[dict[Request, Reply]]:
        """Yields each distinct request's reply, in batches as they finish."""

    def costs(self, trace: Trace, new_tokens: int) -> Mapping[str, float]:
        """Returns the costs of a reply that runs alone: its `gflops` and their parts, or else its `prompt_tokens`."""

    def is_portable(self, method: Method) -> bool:
        """Returns whether an export has lines that run the setting without our runtime."""

    def time(self, request: Request, methods: Iterable[Method]) -> dict[Method, Timing]:
        """Times a whole reply under each setting: alone, in order and past every cache, or raises `Disturbed`."""

    def time_under_load(self, requests: Sequence[Request], in_flight: int) -> dict[Request, Timing]:
        """Keeps so many of these distinct requests open at once, past every cache, and times those under full load."""


def billed_tokens(trace: Trace) -> dict[str, float]:
    """Returns the prompt's tokens and the reply's, summed over the passes of a trace."""
    return {name: sum(getattr(bill, name) for bill in trace.bills) for name in ("prompt_tokens", "output_tokens")}
