"""Amounts, dates, structured replies and transcripts, scored as their users would score them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scoring.test_what_models_write import score
from visual_depth.scoring.answers import parse_option
from visual_depth.scoring.fields import fields_of, json_fields
from visual_depth.scoring.short_answers import answer_match
from visual_depth.scoring.values import order_of, same_value


@pytest.mark.parametrize(
    ("truth", "text"),
    [
        *(("$8.20", "8.20"), ("RM 57.40", "57.40"), ("57.40", "RM57.4"), ("9.00", "9"), ("1.234,50 €", "1234.5")),
        *(("-$3.10", "-3.1"), ("1,200.00", "USD 1200"), ("05 MAR 2018", "05/03/2018"), ("25/12/18", "2018-12-25")),
        *(
            ("March 5th, 2018", "5-Mar-18"),
            ("05/03/2018", "5-3-18"),
            ("3.390E+01", "33.90"),
            ("\uff19\uff0e\uff10", "9"),
        ),
    ],
)
def test_a_value_is_right_however_it_is_written(truth, text):
    row = score(text, [truth], base=truth)
    assert (row["exact_match"], row["exact_match_truth"], row["answer_match_truth"]) == (1, 1, 1)
    assert row["anls_truth"] < 1  # DocVQA's own metric counts letters.
    assert answer_match(f"The receipt shows {text}.", truth)
    assert json_fields(json.dumps({"a": text}), {"a": truth}) == 1


@pytest.mark.parametrize(
    ("truth", "text"),
    [
        *(
            ("007", "7"),
            ("8.20", "82"),
            ("1.234", "1234"),
            ("3.10", "-3.10"),
            ("$5", "€5"),
            ("R12", "12"),
            ("5 kg", "5 lb"),
        ),
        *(
            ("05/03/2018", "03/05/2018"),
            ("05/03/2018", "5 March 2018"),
            ("2018-03-05", "3 May 2018"),
            ("1.2.10", "1.2.2010"),
        ),
    ],
)
def test_another_value_or_a_code_is_wrong(truth, text):
    assert score(text, [truth])["answer_match_truth"] == json_fields(json.dumps({"a": text}), {"a": truth}) == 0


def test_an_ambiguous_date_follows_its_column():
    european, american = order_of(["05/03/2018", '{"date": "25/12/2018"}']), order_of(["12/25/2018", "1 May 2018"])
    assert (european, american, order_of(["25/12/2018", "12/25/2018"])) == ("day first", "month first", None)
    assert same_value("5 March 2018", "05/03/2018", european) and not same_value("5 March 2018", "05/03/2018", american)
    assert not same_value("05/03/2018", "5 March 2018", american)


@pytest.mark.parametrize(
    ("text", "truth", "right"),
    [
        *(("1, 2, 3, 4, 5", "3", False), ("3, 4", "3", False), ("They are 1, 2, 3 in all.", "3", False)),
        *(("It looks like 3 but the answer is 4", "3", False), ("It looks like 3 but the answer is 4", "4", True)),
        *(("I see 3, but actually there are 4.", "3", False), ("There are 3 cats, but they are small.", "3", True)),
        *(("red, green, blue", "green", False), ("It seems red, but the answer is blue.", "red", False)),
        *(("Paris, France", "Paris", True), ("red, green, blue", "red, green, blue", True)),
        ("There are 3. The answer is based on the chart.", "3", True),
        ("It is 01/02/2018 or 25/12/2018.", "25/12/2018", False),
    ],
)
def test_a_reply_gains_nothing_by_naming_many_answers(text, truth, right):
    assert answer_match(text, truth) == right


def f1(text, reference):
    return json_fields(json.dumps(text), fields_of(json.dumps(reference)))


def test_empty_fields_earn_nothing_and_a_missing_item_shifts_no_other():
    filled, empty = {"shop": "a", "date": "b", "tax": 1, "total": 9}, dict.fromkeys(map(str, range(26)))
    assert f1(filled | empty | {"total": 8}, filled | empty) == 0.75 and f1(filled, filled | empty) == 1
    items = [{"name": f"item {n}", "price": n} for n in range(10)]
    assert f1({"menu": items[1:]}, {"menu": items}) == pytest.approx(36 / 38) and f1(items[::-1], items) == 1
    assert f1([10, 20, 30, 40], [20, 10, 40, 30]) == 0 and f1(empty, []) == 1


def test_a_call_of_another_tool_earns_nothing_for_its_arguments():
    call = {"name": "refund", "arguments": {"order": 7, "amount": 3}}
    assert f1([call | {"name": "charge"}], [call]) == 0
    assert f1([call | {"arguments": {"order": 7, "amount": 4}}], [call]) == pytest.approx(2 / 3)


LEAVES = st.one_of(st.none(), st.booleans(), st.integers(0, 3), st.sampled_from(["", "a", "$2.00", "05/03/2018"]))
VALUES = st.recursive(LEAVES, lambda each: st.lists(each, max_size=3) | st.dictionaries(st.sampled_from("abc"), each))
OBJECTS = st.dictionaries(st.sampled_from("abcd"), VALUES)


@given(OBJECTS, OBJECTS)
def test_a_reply_equals_itself_in_any_key_order_and_gains_nothing_by_leaving_a_right_field_out(reply, truth):
    assert f1(dict(reversed(truth.items())), truth) == 1 and 0 <= f1(reply, truth) <= 1
    for key in truth:
        without = {name: each for name, each in reply.items() if name != key}
        assert f1(without, truth) <= f1(reply | {key: truth[key]}, truth)


def test_one_wrong_character_costs_a_transcript_one_share():
    page = "Total due:  1037\n" + "x" * 89
    assert score(page.replace("37", "87").replace("  ", " "), [page])["edit_similarity_truth"] == pytest.approx(
        104 / 105
    )


def test_a_models_own_marks_around_its_answer_do_not_count():
    marked = "It is the cat. <|begin_of_box|>{}<|end_of_box|>".format
    assert parse_option(marked("B"), 3)[0] == "B"
    assert score(marked('{"a": 1}'), ['{"a": 1}'])["json_fields_truth"] == 1
