"""Accounting for what is spent on a model's servers. The most that a request may cost is reserved before it is sent."""

import fcntl
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from visual_depth.config.servers import Budget, Prices
from visual_depth.errors import InputError

FORMAT_VERSION = 1
# No family that we know spends more than a token on this many pixels, unless it enlarges the image.
PIXELS_A_TOKEN = 28 * 28
# For those that do: times the most expensive image so far, or so many tokens before there was one.
MARGIN, FIRST_IMAGE_TOKENS = 4, 4096
Amounts = dict[str, float]


class Spending:
    def __init__(self, budget: Budget | None, file: Path | None) -> None:
        """Keeps the totals in a `file` that every job and run shares.

        Without one, the budget is this object's alone.
        """
        self._budget, self._file = budget.model_dump(exclude_none=True) if budget else {}, file
        self._spent: Amounts = {}
        self._changed, self._open = threading.Condition(), 0

    def reserve(self, text_bytes: int, pixels: list[int], output_tokens: int, prices: Prices | None) -> Amounts:
        """Reserves the most that a request may cost. It waits while requests in flight may give back enough."""
        with self._changed:
            while True:
                with self._locked_totals() as spent:
                    usual = MARGIN * spent.get("dearest_image", 0) or FIRST_IMAGE_TOKENS
                    prompt = text_bytes + sum(max(usual, each / PIXELS_A_TOKEN) for each in pixels)
                    most = _amounts(prompt, output_tokens, prices)
                    if not (short := self._short(spent, most)):
                        _add(spent, most)
                        self._open += 1
                        return most
                if not self._open or short == "requests":
                    raise self._error(short)
                self._changed.wait()

    def count_retry(self) -> None:
        with self._changed, self._locked_totals() as spent:
            if self._short(spent, {"requests": 1}):
                raise self._error("requests")
            _add(spent, {"requests": 1})

    def settle(self, reserved: Amounts, used: tuple[int, int] | None, images: int, prices: Prices | None) -> None:
        """Replaces a reservation by what was `used`. If that is not known, the whole reservation counts as spent."""
        with self._changed, self._locked_totals() as spent:
            if used:
                _add(spent, {key: amount - reserved[key] for key, amount in _amounts(*used, prices).items()})
                spent["dearest_image"] = max(spent.get("dearest_image", 0), images and used[0] / images)
            self._open -= 1
            self._changed.notify_all()

    @property
    def spent(self) -> Amounts:
        with self._changed, self._locked_totals() as spent:
            return {key: spent.get(key, 0) for key in self._budget}

    def _short(self, spent: Amounts, more: Amounts) -> str | None:
        return next((key for key, most in self._budget.items() if spent.get(key, 0) + more.get(key, 0) > most), None)

    def _error(self, key: str) -> InputError:
        return InputError(
            f"another request could exceed the `budget` of {self._budget[key]:,} in {key}: raise it to go on"
        )

    @contextmanager
    def _locked_totals(self) -> Iterator[Amounts]:
        if not (self._file and self._budget):
            yield self._spent
            return
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.touch()
        with self._file.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            spent = json.loads(file.read() or "{}")
            yield spent
            file.seek(0)
            # Never shorter than before, so that one write replaces it whole.
            file.write(json.dumps(spent | {"format_version": FORMAT_VERSION}).ljust(256))


def _amounts(prompt_tokens: float, output_tokens: float, prices: Prices | None) -> Amounts:
    money = prices.of(prompt_tokens, output_tokens) if prices else 0
    return {"requests": 1, "tokens": prompt_tokens + output_tokens, "money": money}


def _add(spent: Amounts, more: Amounts) -> None:
    spent |= {key: spent.get(key, 0) + amount for key, amount in more.items()}
