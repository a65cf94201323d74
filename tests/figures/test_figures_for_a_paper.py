"""The config's choice of a figure's style, panels and width."""

from dataclasses import replace

import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text

from figures.made_up_tables import drawing, made_up
from figures.test_figures_drawn import SHAPES, assert_nothing_overlaps_or_is_clipped, legend
from in_process import jobs_of
from visual_depth import InputError
from visual_depth.figures.render import render
from visual_depth.figures.sheet import Shown
from visual_depth.paper.stages import FIGURES
from visual_depth.workflow.preflight import check_config

TWO = {"small": 12, "large": 40}


def sheet(name, tables, **shown):
    return FIGURES[name].sheet(*(tables[table] for table in FIGURES[name].tables), shown=Shown(**shown))


def panels(sheet):
    return [
        (block.heading, each.title, each.ylabel) for block in sheet.blocks for row in block.rows for each in row.panels
    ]


@pytest.mark.parametrize("name", FIGURES)
@pytest.mark.parametrize(("width", "style"), [(3.3, []), (7, ["ggplot"])])
def test_a_figure_fits_its_width_in_any_style(name, width, style):
    figure = render(replace(sheet(name, made_up(TWO, SHAPES), further=False), width=width), style)
    assert figure.get_figwidth() == pytest.approx(width)
    assert_nothing_overlaps_or_is_clipped(figure)
    assert not any(text.get_path_effects() for text in figure.findobj(Text))  # A PDF would have shapes for them.


@pytest.mark.parametrize("name", [name for name, figure in FIGURES.items() if figure.has_more])
def test_the_papers_panels_and_the_further_ones_are_all_of_them_in_at_most_four_columns(name):
    main, further, whole = (sheet(name, made_up(TWO), **each) for each in ({"further": False}, {"main": False}, {}))
    assert panels(main) and panels(further) and sorted(panels(main) + panels(further)) == sorted(panels(whole))
    assert max(render(each).get_figwidth() for each in (main, further)) < 12.2
    assert not {"BLEU", "KL (nats)", "Normalised entropy", "Gain from the adapter"} & {each[2] for each in panels(main)}


@pytest.mark.parametrize("name", ["substitution", "truncation", "recovery", "decoding", "frontier", "methods"])
def test_a_chosen_metric_is_drawn_whatever_its_range(name):
    tables = {
        key: table.with_columns(
            table["metric"].replace("choice_match", "mine"), *(9 * table[each] for each in ("mean", "low", "high"))
        )
        if "mean" in table.columns
        else table
        for key, table in made_up(datasets=SHAPES).items()
    }
    figure = render(sheet(name, tables, metrics=["mine"], further=False))
    axes = figure.axes[-1 if name == "substitution" else 0]
    assert "mine" in " ".join([axes.get_ylabel(), *legend(figure)])
    assert axes.get_ylim()[1] >= axes.dataLim.y1 > 2


def test_curves_and_their_legend_take_a_styles_colours_and_stay_visible_on_its_ground():
    figure = render(sheet("decoding", made_up(datasets=SHAPES)), ["dark_background"])
    drawn = {line.get_label(): to_hex(line.get_color()) for line in figure.axes[0].lines}
    named = dict(
        zip(legend(figure), (to_hex(each.get_color()) for each in figure.legends[0].legend_handles), strict=True)
    )
    assert (drawn["Greedy"], drawn["Beam"]) == (named["Greedy"], named["Beam"]) == ("#ffffff", "#8dd3c7")
    assert {to_hex(text.get_color()) for text in figure.findobj(Text) if text.get_text()} == {"#ffffff"}


def test_no_style_makes_a_pdfs_text_uneditable_and_only_chosen_datasets_are_drawn(tmp_path):
    (style := tmp_path / "my.mplstyle").write_text("pdf.fonttype: 3\ntext.usetex: True\nsavefig.bbox: tight\n")
    job = drawing("recovery", tmp_path, made_up()).but(style=[str(style)], width=4)
    sizes = []
    for datasets in (None, ["shapes"]):
        job.but(datasets=datasets).run()
        sizes.append(len(pdf := job.output("pdf").read_bytes()))
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/MediaBox [ 0 0 288 " in pdf
    assert sizes[1] < sizes[0]


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        ({"style": "gplot"}, "nearest built-in style is 'ggplot'"),
        ({"metrics": "rougel"}, "figures.metrics: none is named 'rougel'"),
        ({"truncation": {"datasets": ["question"]}}, "figures.truncation.datasets: .* the nearest is 'questions'"),
        ({"truncaton": {}}, "the nearest valid key is 'truncation'"),
    ],
)
def test_a_bad_option_is_explained_before_any_job(tiny_folder, figures, message):
    config = {"models": [{"name": "tiny", "source": str(tiny_folder("llava"))}], "figures": figures}
    with pytest.raises(InputError, match=message):
        check_config(jobs_of(config | {"datasets": [{"name": "questions", "format": "demo"}]}).study)
