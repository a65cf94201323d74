"""A setting that fails in one small subset."""

from dataclasses import replace

import pytest

from decisions.scripted import Scripted, number_in, samples
from visual_depth import Resolution, compare

SMALL_PRINT = range(0, 400, 24)


class MissesSmallPrint(Scripted):
    def says(self, request, right):
        is_missed = getattr(request.method, "scale", 1) < 0.6 and number_in(request) in SMALL_PRINT
        return "?" if is_missed else super().says(request, right)


def compared(**options):
    drawn = [replace(each, subset="small print" if int(each.id) in SMALL_PRINT else "rest") for each in samples(400)]
    return compare(MissesSmallPrint(), drawn, [Resolution(0.75), Resolution(0.5)], **options)


def test_a_subset_that_falls_short_is_named_beside_the_confirmation():
    result = compared(retain=0.8)
    assert result.best == Resolution(0.5)
    assert "under the bar in the subset 'small print', where it keeps 0% on 17 samples." in result.note


@pytest.mark.parametrize("search", [False, True])
def test_with_every_subset_only_a_setting_that_holds_in_each_is_confirmed(search):
    result = compared(retain=0.7, every_subset=True, search=search)
    assert result.best == Resolution(0.75) and "in every subset" in result.note and "under the bar" not in result.note


def test_a_subset_that_is_too_small_to_confirm_is_named():
    result = compared(retain=0.9, every_subset=True)
    assert result.best is None and "it needs more images of 'small print', which has 17" in result.note
