"""The answer is about the requests that the user really has, with a grid and with a search."""

import pytest

from decisions.scripted import Scripted, pixel, samples
from visual_depth import Resolution, Sample, compare

pytestmark = pytest.mark.parametrize("search", [False, True])


class KnowsText(Scripted):
    """A request without an image is as slow as one with an image, whatever the setting."""

    def says(self, request, right):
        return right if int(right) >= 1000 else super().says(request, right)

    def work(self, request):
        return super().work(request) if request.turn.images else 1


def text_only(count):
    return [Sample(str(n), (), f"Say {n}", truth=[str(n)]) for n in range(1000, 1000 + count)]


def test_rows_without_an_image_dilute_the_saving_and_are_no_evidence(search):
    result = compare(KnowsText(), samples(8) + text_only(80), [Resolution(0.5)], search=search)
    row = result.table.row(0, named=True)
    assert result.best is None and not row["confirmed"] and "the 8 images" in result.note
    assert row["latency_saved_low"] <= 4 / 88 <= row["latency_saved_high"] < 0.2


def test_enough_images_among_text_confirm_the_saving_on_the_whole_mix(search):
    result = compare(KnowsText(), samples(120) + text_only(120), [Resolution(0.5)], search=search)
    assert result.best == Resolution(0.5) and result.table["latency_saved"].item() == pytest.approx(0.25, abs=0.04)


def test_one_image_that_is_repeated_does_not_hold_the_confirmation_back(search):
    repeats = [Sample(f"again{n}", pixel(0), "Say 0", truth=["0"]) for n in range(30)]
    backend = Scripted()
    result = compare(backend, samples(1000 if search else 80) + repeats, [Resolution(0.5)], search=search)
    assert result.best == Resolution(0.5) and backend.asked["Resolution(0.5)"] <= 90


def test_the_answer_begins_with_bases_own_score(search):
    class OftenWrong(Scripted):
        def says(self, request, right):
            return super().says(request, right) if int(right) % 25 < 11 else "?"

    note = compare(OftenWrong(), samples(50), [Resolution(0.5)], search=search).note
    assert note.startswith("Base is right 44% of the time on the 50 images")
