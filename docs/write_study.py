"""Writes the manual's results and draws its figures from the packs in docs/results, with no model: `make study`."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import polars as pl
from PIL import Image
from scipy.special import ndtri

from visual_depth.core.stored_answer import all_savings
from visual_depth.figures.render import render
from visual_depth.figures.sheet import Block, Shown, wrapped_rows
from visual_depth.methods.words import in_words
from visual_depth.names import BASE, MAIN_METRIC
from visual_depth.paper.claims.evidence import INCONCLUSIVE, SMALLEST_EFFECT
from visual_depth.paper.claims.findings import NEAR_ONE, SMALLEST_CV_DROP
from visual_depth.paper.claims.table import ALL_MODELS, Claims
from visual_depth.paper.stages import FIGURES, SCORED
from visual_depth.report.claims import gather
from visual_depth.stats.bounds import TAIL
from visual_depth.stats.comparisons import deciding_metric
from visual_depth.store import parquet
from visual_depth.store.parquet import Row
from visual_depth.study.job import Job
from visual_depth.study.layout import table_path
from visual_depth.workflow.status import Audit

DOCS = Path(__file__).parent
PAGES = (DOCS.parent / "README.md", DOCS / "study.md")
PAPER, DISTILLATION, PILOT, CHARTS, TOWER = (
    DOCS / "results" / f"smolvlm{name}" for name in ("", "-distillation", "-pilot", "-charts", "-tower")
)
SERVER = DOCS / "results" / "llama-cpp"
# Each verdict is that of the last of these studies that tested its claim, whatever came out.
OF_THE_CLAIMS = (PILOT, DISTILLATION, PAPER)
SEEDS = (DISTILLATION, *(DOCS / "results" / f"smolvlm-distillation-seed-{seed}" for seed in (1, 2)))
BLOCK = re.compile(r"(<!-- make study: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
WORK = {"gflops": "GFLOPs", "prompt_tokens": "prompt tokens"}
WIDTH = 1660  # Twice a README's, in pixels.
COLUMNS = 3
POWER = 0.8
WELL_TRIED = 100  # The samples that a setting of the search must have answered to be shown.
# The claims whose bar is not the smallest effect that counts.
BARS = {
    "image_stabilises": 0,
    "image_interchangeable": NEAR_ONE,
    "decoding_stabilises": SMALLEST_CV_DROP,
    "reasoning_no_rescue": 0,
}


class Drawing(NamedTuple):
    pack: Path
    figure: str
    panels: Sequence[str] = ()
    """A pattern for "title, y label, x label" of each panel to draw, if the figure has too many for a page."""
    only: dict[str, str] | None = None
    fewest: int = 0
    """The fewest samples of a setting that is drawn."""


AGAINST_COSTS = ("truth.*Seconds per sample$", "truth.*(GFLOPs|tokens) per sample$")
DRAWINGS = {
    "charts": Drawing(CHARTS, "methods", AGAINST_COSTS, fewest=WELL_TRIED),
    "server": Drawing(SERVER, "methods", AGAINST_COSTS),
    "tower": Drawing(TOWER, "methods", AGAINST_COSTS),
    "geometry": Drawing(PAPER, "geometry", only={"dataset": "flickr8k"}),
    "substitution": Drawing(PAPER, "substitution", only={"dataset": "flickr8k"}),
    **{name: Drawing(PAPER, name) for name in ("truncation", "reasoning")},
    **{name: Drawing(DISTILLATION, name) for name in ("recovery", "decoding", "frontier")},
}


def table(pack: Path, name: str) -> pl.DataFrame:
    return Job(root=pack, inputs={"table": [table_path(name)]}).read("table", name.partition("/")[0])


@cache
def judged(pack: Path) -> pl.DataFrame:
    """Judges a pack's claims anew from the scores of single samples."""
    stored = parquet.read_footer(pack / table_path("claims")).provenance
    places = {stage: f"scores/{stage}/" for stage in SCORED} | {"models": "models/", "costs": "costs/"}
    places |= {name: table_path(name) for name in ("geometry_samples", "stabilisation")}
    inputs = {key: [name for name in stored["inputs"] if name.startswith(place)] for key, place in places.items()}
    return pl.DataFrame(Claims(**stored["settings"], root=pack, inputs=inputs).rows())


def claims() -> pl.DataFrame:
    found, *larger = map(judged, OF_THE_CLAIMS)
    for each in larger:
        found = found.update(each.filter("ran"), on=["model", "claim"], include_nulls=True)
    return found


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def ranged(row: Row, value: str, spec: str, ends: str = "") -> str:
    low, high = row[f"{ends}low"], row[f"{ends}high"]
    return f"{row[value]:{spec}}" + (f" ({low:{spec}} to {high:{spec}})" if low != high else "")


def headline(pack: Path) -> str:
    (row,) = table(pack, "best_setting").filter("recommended").to_dicts()
    (entry,) = table(pack, "method_costs").filter(setting=row["setting"])["entry"]
    return (
        f"**`{row['setting']}` {all_savings(row)}.** {in_words(json.loads(entry))} It kept {row['retained']:.0%} of "
        f"base's quality on {row['n']} questions, and is confirmed to keep at least {row['retain']:.0%}."
    )


def verified(pack: Path) -> str:
    """Says what `verify --json` found for the export of a search's answer. Its list of losses is stored as a count."""
    found = json.loads((DOCS / "verified" / f"{pack.name}.json").read_text())
    alone = found["alone"]
    return (
        f"On {found['n']} questions about {found['images']} images that the search had not seen, "
        f"`{found['setting']}` kept {found['retained']:.0%} of base's quality. Its lower bound is {found['low']:.0%} "
        f"against a bar of {found['retain']:.0%}, so the verdict is **{found['quality']}**. "
        f"It won on {found['won']} questions and lost on {found['lost']}. "
        f"In plain transformers it saved {ranged(alone, 'latency_saved', '.0%', 'latency_saved_')} of the time, and "
        f"the median reply went from {alone['base']['median_s']:.1f} s to {alone['setting']['median_s']:.1f} s."
    )


def settings(pack: Path, shown: str = "", fewest: int = 0) -> str:
    """Describes the settings whose labels match `shown`, and that answered `fewest` samples or more."""
    scores, costs = table(pack, "methods"), table(pack, "method_costs")
    measure = {"metric": deciding_metric(scores, table(pack, "best_setting")), "against": "truth"}
    base = table(pack, "controls/methods").filter(control=BASE, **measure).with_columns(setting=pl.lit(BASE))
    own = scores.filter(pl.col("setting").str.contains(shown), pl.col("n") >= fewest, **measure)
    rows = pl.concat([base, own], how="diagonal").select("setting", "mean", "low", "high", "retained", "n")
    work = "gflops" if costs["gflops"].count() else "prompt_tokens"
    return markdown(
        ["setting", WORK[work], "seconds", "time saved", measure["metric"].replace("_", " "), "kept", "samples"],
        (
            [
                BASE if row["setting"] == BASE else f"`{row['setting']}`" + ", ignored" * bool(row["ignored"]),
                f"{row[work]:,.0f}",
                f"{row['latency_ms'] / 1000:.1f}" if row["timings"] else "not timed",
                ranged(row, "latency_saved", "z.0%", "latency_saved_") if row["latency_saved"] else "",
                ranged(row, "mean", ".2f"),
                "" if row["retained"] is None else f"{row['retained']:.0%}",
                str(row["n"]),
            ]
            for row in rows.join(costs.drop("n"), "setting").sort(work, descending=True, maintain_order=True).to_dicts()
        ),
    )


def verdicts() -> str:
    def cell(row: Row) -> str:
        verdict = row["verdict"] if row["verdict"] == INCONCLUSIVE else f"**{row['verdict']}**"
        if row["value"] is None:
            return verdict
        lack = ", too few for an interval" * (row["low"] is None)
        return f"{verdict}<br>{ranged(row, 'value', '.2f')}, n = {row['n']}{lack}"

    models = claims().filter(pl.col("model") != ALL_MODELS)["model"].unique(maintain_order=True)
    return markdown(
        ["claim", "the paper", *models],
        (
            [f"{claim.statement}<br>`{claim.name}`", "holds", *[*map(cell, claim.rows), "both together"][: len(models)]]
            for claim in gather(claims())
        ),
    )


def tally() -> str:
    """Says how many claims got each verdict."""
    counts = claims().filter(pl.col("model") != ALL_MODELS).group_by("model", "verdict").len().sort("model", "verdict")
    return " ".join(
        f"On {own['model'][0]}: {', '.join(f'{n} {verdict}' for _, verdict, n in own.reverse().rows())}."
        for own in counts.partition_by("model", maintain_order=True)
    )


def samples_to_decide(row: Row) -> str:
    """Estimates how many samples would decide a claim four times in five, if its statistic is as it was observed."""
    bar = BARS.get(row["claim"], SMALLEST_EFFECT)
    if row["low"] > bar:  # The interval has passed, and a control has left the claim open.
        return "more would not help"
    margin = row["value"] - row["low"] if row["value"] > bar else row["high"] - row["value"]
    widening = 1 + ndtri(POWER) / ndtri(1 - TAIL)
    needed = row["n"] * (widening * margin / (row["value"] - bar)) ** 2
    return f"{float(format(needed, '.2g')):,.0f}"


def undecided() -> str:
    rows = claims().filter(pl.col("model") != ALL_MODELS, verdict=INCONCLUSIVE).drop_nulls(["low", "high"])
    return markdown(
        ["claim", "model", "ruled out: an effect over", "samples so far", "samples to decide it"],
        (
            [f"`{row['claim']}`", row["model"], f"{row['high']:.2f}", str(row["n"]), samples_to_decide(row)]
            for row in rows.sort("claim", "model").to_dicts()
        ),
    )


def similarities(pack: Path) -> pl.DataFrame:
    """Returns the semantic similarity at each cut with an adapter, and in `unadapted` that without one."""
    style = table(pack, "controls/recovery").filter(control="style_only")
    rows = pl.concat([style, table(pack, "recovery")], how="diagonal").filter(metric="semantic_similarity")
    keys = ["model", "cut", "against"]
    unadapted = rows.filter(adapted=False).select(*keys, unadapted="mean")
    return rows.filter("adapted").join(unadapted, keys).sort(keys)


def gains() -> str:
    def cells(row: Row) -> list[str]:
        return [f"{row['unadapted']:.2f} to {row['mean']:.2f}", ranged(row, "gain", ".2f", "gain_")]

    base, truth = (similarities(DISTILLATION).filter(against=each).to_dicts() for each in (BASE, "truth"))
    return markdown(
        ["model", "cut", "similarity to base", "gain", "similarity to people's captions", "gain"],
        ([own["model"], str(own["cut"]), *cells(own), *cells(true)] for own, true in zip(base, truth, strict=True)),
    )


def seeds() -> str:
    """Gives the gain of each seed's adapter, at the cut that every seed trained."""
    (repeated,) = table(SEEDS[-1], "recovery").select("model", "cut").unique().to_dicts()
    rows = (similarities(pack).filter(against=BASE, **repeated).row(0, named=True) for pack in SEEDS)
    return markdown(
        ["seed", "similarity to base", "gain"],
        ([str(seed), f"{row['mean']:.3f}", ranged(row, "gain", ".3f", "gain_")] for seed, row in enumerate(rows)),
    )


def base_scores() -> str:
    """Sets base's score against the truth beside what it would score without seeing the right image."""
    names = {BASE: BASE, "no_image": "with no image", "wrong_image": "with another image", "chance": "chance"}
    is_main = pl.col("metric") == pl.col("task").replace_strict(MAIN_METRIC)
    rows = table(PAPER, "controls/truncation").filter(is_main, against="truth").sort("model", "dataset")

    def cells(own: pl.DataFrame) -> list[str]:
        scores = {row["control"]: ranged(row, "mean", ".2f") for row in own.to_dicts()}
        return [own["model"][0], own["dataset"][0], *(scores.get(control, "") for control in names)]

    pairs = rows.partition_by("model", "dataset", maintain_order=True)
    return markdown(["model", "dataset", *names.values()], map(cells, pairs))


def cuts() -> str:
    rows = table(PAPER, "recommendation").filter(pl.col("task").is_not_null(), confirmed=True, adapted=False)
    columns = {"model": "", "dataset": "", "cut": "", "retained": ".0%", "flops_saved": ".1%", "cache_saved": ".0%"}
    return markdown(
        ["model", "dataset", "cut", "quality kept", "FLOPs saved", "cache saved"],
        ([format(row[column], spec) for column, spec in columns.items()] for row in rows.to_dicts()),
    )


BLOCKS: dict[str, Callable[[], str]] = {
    "headline": lambda: headline(CHARTS),
    "charts": lambda: settings(CHARTS, fewest=WELL_TRIED),
    "verified": lambda: verified(CHARTS),
    "server": lambda: settings(SERVER),
    "tower": lambda: settings(TOWER, r"^[^C]|0\.8\)$"),
    "verdicts": verdicts,
    "tally": tally,
    "undecided": undecided,
    "gains": gains,
    "seeds": seeds,
    "base": base_scores,
    "cuts": cuts,
}


def pages() -> dict[Path, str]:
    return {
        page: BLOCK.sub(lambda found: f"{found[1]}\n{BLOCKS[found[2]]()}\n\n{found[3]}", page.read_text())
        for page in PAGES
    }


def narrowed(block: Block, patterns: Sequence[str]) -> Block:
    panels = (panel for row in block.rows for panel in row.panels)
    named = {f"{each.title}, {getattr(each, 'ylabel', '')}, {each.xlabel}": each for each in panels}
    kept = [panel for pattern in patterns for name, panel in named.items() if re.search(pattern, name)]
    if len(kept) != len(patterns):
        raise LookupError(f"each of {patterns} must match one of the panels {list(named)}")
    return replace(block, rows=[replace(block.rows[0], panels=row.panels) for row in wrapped_rows(kept, COLUMNS)])


def picture(name: str) -> Image.Image:
    pack, figure, panels, only, fewest = DRAWINGS[name]
    tables = {each: table(pack, each).filter(True, **only or {}) for each in FIGURES[figure].tables}
    if fewest:
        tables[figure] = tables[figure].filter(pl.col("n") >= fewest)
    sheet = FIGURES[figure].sheet(*tables.values(), shown=Shown(further=False))
    drawn = render(replace(sheet, blocks=[narrowed(block, panels) for block in sheet.blocks]) if panels else sheet)
    drawn.savefig(png := BytesIO(), dpi=WIDTH / drawn.get_figwidth())
    # Fewer colours keep the repository small. The faster methods merge pale bands with the white ground.
    return Image.open(png).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)


def unsound() -> list[str]:
    packs = sorted((DOCS / "results").iterdir())
    found = ((pack, each) for pack in packs for each in Audit(pack).everything())
    return [f"{pack / each.path} is {each.state}: {each.reason}" for pack, each in found if each.state != "sound"]


if __name__ == "__main__":
    if faults := unsound():
        raise SystemExit("\n".join(faults))
    for path, text in pages().items():
        path.write_text(text)
    for name in DRAWINGS:
        picture(name).save(DOCS / "figures" / f"{name}.png", optimize=True)
    print(f"Audited docs/results, and wrote README.md, docs/study.md and {len(DRAWINGS)} figures. {tally()}")
