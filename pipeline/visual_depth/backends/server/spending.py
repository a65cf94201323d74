"""Accounts for what a model's servers cost. The most that an attempt may cost is reserved before it is sent."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from visual_depth.backends.server.wire import Usage
from visual_depth.config.servers import DEFAULT_MONEY, Budget, Prices
from visual_depth.errors import InputError
from visual_depth.locks import held

FORMAT_VERSION = 1
# No family that we know spends more than a token on this many pixels, unless it enlarges the image.
PIXELS_A_TOKEN = 28 * 28
# For those that do: times the most expensive image so far, or so many tokens before there was one.
MARGIN, FIRST_IMAGE_TOKENS = 4, 4096
# Not every server counts thinking towards the limit, so a reply may have so many times the longest so far.
OUTPUT_MARGIN = 2
LOCK_SECONDS = 60
Amounts = dict[str, float]


class Spending:
    """What a model's servers have cost so far."""

    def __init__(self, budget: Budget | None, file: Path | None) -> None:
        """Keeps the totals in a `file` that every job and run shares. Without one, they are this object's alone."""
        self._budget, self._file = budget, file
        self._spent: Amounts = {}
        self._changed, self._open = threading.Condition(), 0

    def limits(self, prices: Prices | None) -> Amounts:
        """Returns the budget's limits. What has `prices` has a limit by default."""
        if self._budget is None:
            return {"money": DEFAULT_MONEY} if prices else {}
        return self._budget.model_dump(exclude_none=True)

    def reserve(self, text_bytes: int, pixels: list[int], output_tokens: int, prices: Prices | None) -> Amounts:
        """Reserves the most that an attempt may cost. It waits while those in flight may give back enough."""
        limits = self.limits(prices)
        with self._changed:
            while True:
                with self._totals(prices) as spent:
                    usual = MARGIN * spent.get("dearest_image", 0) or FIRST_IMAGE_TOKENS
                    prompt = text_bytes + sum(max(usual, each // PIXELS_A_TOKEN) for each in pixels)
                    output = max(output_tokens, OUTPUT_MARGIN * spent.get("longest_output", 0))
                    most = _amounts(Usage(round(prompt), round(output)), prices)
                    short = next((key for key in limits if spent.get(key, 0) + most[key] > limits[key]), None)
                    if not short:
                        _add(spent, most)
                        self._open += 1
                        return most
                if not self._open or short == "requests":
                    advice = "raise it" if self._budget else "that is the default, so give the model a larger one"
                    raise InputError(
                        f"another request could exceed the `budget` of {limits[short]:,} in {short}: {advice} to go on"
                    )
                self._changed.wait()

    def settle(self, reserved: Amounts, used: Usage | None, images: int, prices: Prices | None) -> None:
        """Replaces a reservation by what was `used`. If that is not known, the whole reservation counts as spent."""
        with self._changed, self._totals(prices) as spent:
            if used:
                _add(spent, {key: amount - reserved[key] for key, amount in _amounts(used, prices).items()})
                spent["dearest_image"] = max(spent.get("dearest_image", 0), images and used.prompt / images)
                spent["longest_output"] = max(spent.get("longest_output", 0), used.output)
            self._open -= 1
            self._changed.notify_all()

    def left(self, prices: Prices | None) -> Amounts:
        """Returns what is left of each limit."""
        with self._changed, self._totals(prices) as spent:
            return {key: most - spent.get(key, 0) for key, most in self.limits(prices).items()}

    @contextmanager
    def _totals(self, prices: Prices | None) -> Iterator[Amounts]:
        if not (self._file and (prices or self.limits(prices))):
            yield self._spent
            return
        with held(self._file.with_name(".lock"), f"another job keeps {self._file} locked", LOCK_SECONDS):
            self._file.touch()
            with self._file.open("r+") as file:
                spent = json.loads(file.read() or "{}")
                yield spent
                file.seek(0)
                # Never shorter than before, so that one write replaces it whole.
                file.write(json.dumps(spent | {"format_version": FORMAT_VERSION}).ljust(256))


def _amounts(usage: Usage, prices: Prices | None) -> Amounts:
    return {"requests": 1, "tokens": usage.prompt + usage.output, "money": prices.of(*usage) if prices else 0}


def _add(spent: Amounts, more: Amounts) -> None:
    spent |= {key: spent.get(key, 0) + amount for key, amount in more.items()}
