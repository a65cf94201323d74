"""Sends a model's requests within its limits: so many at once, inside its budget, and again after a passing fault."""

import json
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any

from visual_depth.backends.server import wire
from visual_depth.backends.server.connection import Connection
from visual_depth.backends.server.faults import Fault
from visual_depth.backends.server.spending import Spending
from visual_depth.config.entries import Model
from visual_depth.config.servers import Prices
from visual_depth.data import chat_body
from visual_depth.data.images import size_of
from visual_depth.methods.method import Call

# An attempt waits so many times the slowest reply so far, within these bounds, and so long for each token of its limit.
PATIENCE, LEAST_SECONDS, FIRST_SECONDS, MOST_SECONDS, SECONDS_A_TOKEN = 10, 15, 120, 600, 0.1
# The most that a chat template adds, and what a request with no limit is taken to have.
TEMPLATE_TOKENS, USUAL_LIMIT = 100, 4096

logger = logging.getLogger(__name__)


class Client:
    """All the connections of one served model and its settings."""

    def __init__(self, entry: Model, spending: Spending) -> None:
        self._timeout, self._spending, self._slots = entry.timeout, spending, threading.Semaphore(entry.in_flight)
        self._connection, self._slowest = cache(Connection), defaultdict[str, float](float)

    def to(self, call: Call) -> Connection:
        return self._connection(call.endpoint, call.api_key_env)

    def send(
        self, call: Call, body: Mapping[str, Any], images: Sequence[bytes], is_typical: bool = True
    ) -> tuple[Any, int]:
        """Returns the answer to a `body` that holds these images, with the number of attempts, or raises a `Fault`.

        The time of a request that `is_typical` sets how long later ones are waited for.
        """
        limit, prices = chat_body.limit_of(body) or USUAL_LIMIT, Prices(**call.prices) if call.prices else None
        pixels, text = [width * height for width, height in map(size_of, images)], _text_bytes(body)
        with self._slots:
            for attempts in count(1):
                reserved = self._spending.reserve(text + TEMPLATE_TOKENS, pixels, limit, prices)
                used, started = None, time.monotonic()
                try:
                    answer = self.to(call).complete(body, self._seconds(call, limit, attempts))
                    used = wire.usage_of(answer)
                    break
                except Fault as error:
                    used, fault = None if error.may_be_billed else wire.Usage(0, 0), error
                finally:
                    self._spending.settle(reserved, used, len(images), prices)
                if (pause := fault.pause(attempts)) is None:
                    raise fault
                if fault.is_late:
                    logger.warning(
                        "  %s gave no reply in %.0f s; asking again", call.server, time.monotonic() - started
                    )
                time.sleep(pause)
        self._slowest[call.server] = max(self._slowest[call.server], is_typical * (time.monotonic() - started))
        return answer, attempts

    def _seconds(self, call: Call, limit: int, attempts: int) -> float:
        """Returns how long an attempt waits. Each waits twice as long as the last."""
        usual = max(LEAST_SECONDS, PATIENCE * slowest) if (slowest := self._slowest[call.server]) else FIRST_SECONDS
        return self._timeout or max(min((usual + limit * SECONDS_A_TOKEN) * 2 ** (attempts - 1), MOST_SECONDS), usual)


def _text_bytes(body: Mapping[str, Any]) -> int:
    """Returns the size of all in a body that may become tokens, but for its images."""
    texts = [[chat_body.text_of(message), message.get("tool_calls")] for message in body["messages"]]
    fields = [body.get(name) for name in ("tools", "functions", "response_format")]
    return len(json.dumps([texts, fields], ensure_ascii=False).encode(errors="replace"))
