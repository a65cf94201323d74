"""PDFs, TIFFs of several pages, HEIC photos and videos."""

from base64 import b64encode

import pypdfium2
import pytest
from PIL import Image

from data.sample_files import by_id, encoded, entry, refusal, samples, write
from visual_depth import Dpi, Sample
from visual_depth.cli import main
from visual_depth.data.images import open_image, upright_size_of
from visual_depth.data.sources import check_samples, survey
from visual_depth.families.family import Pictures
from visual_depth.methods.baselines import scale_under

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
FORM = b"""%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[4 0 R]/NeedAppearances true>>>> endobj
2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 144 72]/Annots[4 0 R]>> endobj
4 0 obj <</Type/Annot/Subtype/Widget/FT/Tx/T(total)/V(VALUE)/DA(/Helv 30 Tf 0 g)/F 4/Rect[0 0 144 72]/P 3 0 R>> endobj
trailer <</Root 1 0 R>>
"""


def document(format):
    """Three pages of two inches by one."""
    first, *others = (Image.new("RGB", (144, 72), colour) for colour in COLOURS)
    return encoded(first, format, save_all=True, append_images=others, resolution=72)


def pages_in(sample):
    return [(colour := open_image(each).getpixel((20, 20))).index(max(colour)) + 1 for each in sample.images]


def blank_pdf(name, pages, side=72):
    with pypdfium2.PdfDocument.new() as pdf:
        for _ in range(pages):
            pdf.new_page(side, side)
        pdf.save(name)


def table(*cells, **keys):
    write("t.csv", "\n".join(["id,image,question", *(f"{n},{cell},Why?" for n, cell in enumerate(cells))]))
    return entry("table", "t.csv", **keys)


@pytest.mark.parametrize(("name", "format"), [("scan.pdf", "PDF"), ("Scan.TIF", "TIFF")])
def test_each_page_is_an_image_and_a_number_names_one(name, format):
    write(name, data := document(format))
    found = by_id(table(name, f"{name}#2", f"{name}#3; {name}#1", b64encode(data).decode()))
    assert [pages_in(found[key]) for key in "0123"] == [[1, 2, 3], [2], [3, 1], [1, 2, 3]]
    assert pages_in(Sample("a", [name])) == [1, 2, 3] and pages_in(Sample("a", f"{name}#3")) == [3]
    assert f"row 2, {write(name, data)}#4: it has no page 4" in refusal(table(f"{name}#4"), check_samples)


def test_a_pdf_is_rendered_at_the_datasets_resolution_and_a_setting_lowers_it():
    write("scan.pdf", document("PDF"))
    assert survey(table("scan.pdf#1"), 0).has_pdfs
    assert [open_image(samples(table("scan.pdf#1", dpi=dpi))[0].images[0]).size for dpi in (150, 300)] == [
        (300, 150),
        (600, 300),
    ]
    page, photo = open_image(samples(table("scan.pdf#1"))[0].images[0]), Image.new("RGB", (300, 150))
    (step,) = Dpi(50).image_steps()
    assert [each.size for each in step(Pictures([page, photo], {}), None, None).images] == [(100, 50), (300, 150)]
    assert [scale_under(Dpi(dpi), page.size, page.info) for dpi in (50, 600)] == [1 / 3, 1]


def test_what_was_typed_into_a_form_is_drawn():
    assert open_image(Sample("a", FORM).images[0]).convert("L").getextrema()[0] < 100


def test_in_a_folder_each_page_is_a_sample_unless_its_document_is_asked_for_fields():
    write("scans/a.pdf", document("PDF"))
    assert {name: pages_in(each) for name, each in by_id(entry("folder", "scans")).items()} == {
        f"a.pdf#{n}": [n] for n in (1, 2, 3)
    }
    assert pages_in(by_id(entry("folder", "scans", fields=["total"], prompt="As JSON."))["a.pdf"]) == [1, 2, 3]


def test_pages_of_one_document_are_never_split_between_training_and_evaluation():
    write("a.pdf", document("PDF"))
    assert "nothing is left for training" in refusal(table("a.pdf#1", "a.pdf#2", limit=1, train_limit=1))


@pytest.mark.parametrize(
    ("pages", "side", "cause"),
    [
        (2000, 72, "it has 2,000 pages, and the limit is 64"),
        (1, 14_000, "a page has more than the limit of 160,000,000 pixels at 150 dpi"),
        (60, 5_000, "its pages have more than the limit of 1,000,000,000 pixels in all"),
    ],
)
def test_a_document_beyond_a_limit_is_refused_before_any_page_is_rendered(pages, side, cause, monkeypatch):
    blank_pdf("big.pdf", pages, side)
    monkeypatch.setattr("visual_depth.data.pages.rendered", None)
    assert cause in refusal(table("big.pdf"), check_samples)


def test_the_pages_of_several_documents_count_towards_one_limit():
    blank_pdf("a.pdf", 40)
    assert "row 2: it has 80 images, and the limit is 64" in refusal(table("a.pdf; a.pdf"), check_samples)


def test_a_damaged_document_is_named_and_gives_no_pages():
    write("a.pdf", b"%PDF-1.4 and then nothing")
    write("b.tif", document("TIFF")[:-20_000])
    said = refusal(table("a.pdf", "b.tif"), check_samples)
    assert "a.pdf: not a readable PDF" in said and "b.tif: the image is damaged" in said


@pytest.mark.parametrize("format", ["HEIF", "JPEG", "TIFF"])
def test_a_phones_photo_is_read_upright(format):
    (exif := Image.Exif())[274] = 6
    photo = encoded(Image.new("RGB", (64, 32), "red"), format, exif=exif.tobytes())
    assert open_image(photo).size == upright_size_of(photo) == (32, 64)


def test_a_video_is_refused_with_its_cause(capsys):
    write("clips/a.mp4", b"video")
    for config, data in (("a.yaml", "clips"), ("b.yaml", "clips/a.mp4")):
        assert main(["init", config, "--model", "m", "--endpoint", "http://127.0.0.1:1/v1", "--data", data]) == 1
        assert "still images only" in capsys.readouterr().err
    assert "row 2: 'clips/a.mp4' is a video" in refusal(table("clips/a.mp4"))
    write("clips/a.png", encoded(Image.new("RGB", (4, 4))))
    assert "videos are left out (1)" in survey(entry("folder", "clips"), 0).describe("d")
