from datetime import date, time

import pytest
from openpyxl import Workbook

from data.sample_files import by_id, entry, png, refusal, samples, write

HEADER = ("Image", "Question", "Answer")


def workbook(*rows, change=lambda sheet: None):
    write("x.png", png(0))
    book = Workbook()
    for row in rows:
        book.active.append(row)
    change(book.active)
    book.save("t.xlsx")
    return entry("table", "t.xlsx")


@pytest.mark.parametrize(
    ("value", "number_format", "typed"),
    [
        ("007", "@", "007"),
        (7, "000", "007"),
        (4, "General", "4"),
        (1200, "General", "1200"),
        (1200, "#,##0", "1,200"),
        (0.1 + 0.2, "General", "0.3"),
        (-1.5, "0.00", "-1.50"),
        (1.2345, "0.00", "1.2345"),
        (0.07, "0%", "7%"),
        (True, "General", "TRUE"),
        (date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        (time(9, 5), "h:mm", "9:05"),
    ],
)
def test_a_cell_is_read_as_it_was_typed(value, number_format, typed):
    dataset = workbook(
        HEADER, ("x.png", "?", value), change=lambda sheet: setattr(sheet["C2"], "number_format", number_format)
    )
    assert samples(dataset)[0].truth == (typed,)


def test_titles_empty_rows_merged_cells_and_a_sheet_of_notes():
    def change(sheet):
        sheet.merge_cells("A4:A5")
        sheet.parent.create_sheet("Notes", 0).append(("image", "the file to show"))

    dataset = workbook(("My questions",), (), HEADER, ("x.png", "One?", 1), (None, "Two?", 2), (), change=change)
    assert {name: (sample.images, sample.question) for name, sample in by_id(dataset).items()} == {
        "row-1": ((png(0),), "One?"),
        "row-2": ((png(0),), "Two?"),
    }


def test_refusals_name_their_cause():
    row = ("x.png", "?", "a")
    assert "the formula in C2 has no result" in refusal(workbook(HEADER, ("x.png", "?", "=1+1")))
    assert "row 3: the image 'gone.png'" in refusal(workbook(HEADER, row, ("gone.png", "?", "a")))
    assert "pictures in a sheet are not read" in refusal(workbook(HEADER, (None, "?", "a")))
    assert "both hold a table" in refusal(
        workbook(HEADER, row, change=lambda sheet: sheet.parent.copy_worksheet(sheet))
    )
    assert "limit of 5,000,000 cells" in refusal(workbook(HEADER, row, change=lambda sheet: sheet.cell(10**6, 99, "x")))
