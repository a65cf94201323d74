"""Compares amounts, numbers and dates as values, however they are written."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Literal, NamedTuple

from dateutil.parser import parse
from price_parser import Price

from visual_depth.scoring.answers import NARROW

Order = Literal["day first", "month first"]
_DIGITS = r"(?:[1-9]\d{0,2}(?:[,.' ]\d{3})+|[1-9]\d*|0)(?:[.,]\d+)?"
_AMOUNT = re.compile(rf"(-?) ?([^\d\s.,-]{{1,3}}\.?)? ?(-?)({_DIGITS}) ?([^\d\s.,-]{{1,3}})?")
# As a spreadsheet writes a number. Without the sign, 12E3 is more likely a code.
_EXPONENT = re.compile(r"-?\d(?:\.\d+)?[eE][+-]\d\d?")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY, _YEAR = r"\d{1,2}(?:st|nd|rd|th)?", r"(?:\d{4}|\d{2})"
DATE = re.compile(
    rf"\b(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2{_YEAR}|\d\d?\.\d\d?\.\d{{4}}"
    rf"|{_DAY}[-/ ]?{_MONTH}[-/, ]{{0,2}}{_YEAR}|{_MONTH} {_DAY},? \d{{4}})\b",
    re.IGNORECASE,
)


class Amount(NamedTuple):
    number: Decimal
    currency: str


@lru_cache(2**16)
def amount_of(text: str) -> Amount | None:
    """Returns the number that the whole text is, with any currency. With a leading zero it is a code, and no number."""
    if _EXPONENT.fullmatch(text := text.translate(NARROW).strip().rstrip(".")):
        return Amount(Decimal(text), "")
    if not (found := _AMOUNT.fullmatch(text)):
        return None
    sign, before, inner_sign, digits, after = found.groups("")
    # A lone point is a decimal one. Elsewhere the library tells the separators apart.
    price = Price.fromstring(digits, decimal_separator="." if re.fullmatch(r"\d+\.\d+", digits) else None)
    # Letters before a whole number, as in the seat R12, are more likely a code than a currency.
    is_code = before.isalpha() and digits.isdecimal() and f"{before}{digits}" in text
    currency = before.rstrip(".") or after
    is_known = not currency or Price.fromstring(f"{currency} 1").currency == currency
    if price.amount is None or is_code or not is_known or (before and after):
        return None
    return Amount(-price.amount if sign or inner_sign else price.amount, currency)


@lru_cache(2**16)
def dates_of(text: str) -> dict[Order, date]:
    """Returns the date that the whole text is, in each order of day and month that it can be read in."""
    found: dict[Order, date] = {}
    if DATE.fullmatch(text := text.translate(NARROW).strip().rstrip(".")):
        orders: tuple[Order, ...] = ("day first", "month first")
        for order in orders:
            with suppress(ValueError, OverflowError):
                day_first = order == "day first" and not text[:4].isdecimal()
                found[order] = parse(text, dayfirst=day_first).date()
    return found


def order_of(texts: Iterable[str]) -> Order | None:
    """Returns the order of day and month that the numeric dates in these texts show, unless they show none or both."""
    starts = (re.match(r"(\d\d?)\D(\d\d?)\D", each[0]) for text in texts for each in DATE.finditer(text))
    shown = Counter((int(each[1]) > 12, int(each[2]) > 12) for each in starts if each)
    day_first, month_first = shown[True, False], shown[False, True]
    return None if bool(day_first) == bool(month_first) else "day first" if day_first else "month first"


def same_value(text: str, reference: str, order: Order | None = None) -> bool:
    """Says whether two texts are the same amount or the same date. `order` is that of the references' column."""
    if (given := amount_of(text)) and (wanted := amount_of(reference)):
        # A symbol and a code, such as $ and USD, may well be one currency.
        are_alike = given.currency and wanted.currency and given.currency.isalpha() == wanted.currency.isalpha()
        return given.number == wanted.number and not (are_alike and given.currency != wanted.currency)
    if not ((said := dates_of(text)) and (meant := dates_of(reference))):
        return False
    if order:
        return said.get(order) == meant.get(order)
    # A reference that can be read in two ways matches only what is written in its own order.
    return said == meant or (len(readings := set(meant.values())) == 1 and readings <= set(said.values()))
