"""The files of an export that people read and run: its card, run.py and what that requires."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from visual_depth.core.stored_answer import subsets_falling_short
from visual_depth.data.images import opaque
from visual_depth.data.pages import rendered
from visual_depth.data.prompts import Wording, forms_of
from visual_depth.data.sample import Sample
from visual_depth.export.choice import Choice, Results, table_of_answers
from visual_depth.export.served import on_server
from visual_depth.methods.words import in_words
from visual_depth.names import ALL_TASKS, BASE, DPI, OUTPUT_METRICS
from visual_depth.report.page import templates
from visual_depth.requests import Turn
from visual_depth.scoring.conventions import FOLLOWS
from visual_depth.scoring.coordinates import coordinates_in, rescaled
from visual_depth.store.parquet import Row
from visual_depth.study import layout
from visual_depth.study.layout import table_path

if TYPE_CHECKING:
    from visual_depth.export.any_engine import AnyEngine

EXAMPLE_OPTIONS = ("{first option}", "{second option}")


def files(
    results: Results, choice: Choice, record: Mapping[str, Any], folder: Path, engine: "AnyEngine | None"
) -> dict[str, str]:
    environment = templates("visual_depth.export", keep_trailing_newline=True)
    environment.filters |= {"repr": repr, "code": _code, "share": "{:.1%}".format}
    run, asking = results.runs(choice.stage)[0], record["asking"]
    drawn, packages = _drawn(results, run), run.get("made_with", [run["packages"]])[-1]
    is_log = any(drawn.get("messages", ()))
    served = on_server(record, is_log) if "endpoint" in record else None
    turn, (costs, machine) = (
        asking.get("task") and _example_turn(asking, any(drawn["question"])),
        _costs(results, choice),
    )
    facts = {
        "opaque": inspect.getsource(opaque),
        "rendered": inspect.getsource(rendered),
        "rescaling": asking.get(FOLLOWS) and f"{inspect.getsource(coordinates_in)}\n\n{inspect.getsource(rescaled)}",
        "dpi": asking.get("dpi", DPI),
        "in_turn": asking["fields"] if isinstance(asking.get("fields"), dict) else {},
        "weak_subsets": _weak_subsets(results, choice),
        "model": results.model,
        "label": choice.label,
        "meaning": in_words(choice.setting.entry),
        "has_adapter": choice.setting.adapter is not None,
        "record": record,
        "asking": asking,
        "turn": turn,
        "asks": any(drawn["question"]),
        "own_requests": is_log or len(set(drawn.get("system", ()))) > 1,
        "is_log": is_log,
        "folder": str(folder),
        "code": _code_files(record.get("method", {})),
        "engine": engine,
        "served": served,
        "device": run["models"][results.model].get("device"),
        "machine": machine,
        "packages": packages,
        "verdict": verdict(results, choice),
        "scores": _scores(results, choice),
        "costs": costs,
        "example_options": "A. {}\nB. {}".format(*EXAMPLE_OPTIONS),
        "new_tokens": 1 if turn and turn.reply_start else asking.get("max_new_tokens", 32),
        "model_arguments": f"{record['source']!r}, revision={record.get('revision')!r}, dtype={record.get('dtype')!r}",
    }
    needed: tuple[str, ...] = ("openai", "pillow") if served else ("visual-depth",)
    if engine:
        needed = (
            *("torch", "torchvision", "transformers", "accelerate", "pillow"),
            *["peft"] * engine.is_peft,
            *["visual-depth"] * bool(engine.applied),
        )
    needed += ("pypdfium2", "pillow-heif") if served or engine else ()
    return {
        "README.md": environment.get_template("card.md").render(facts, here=repr(str(folder)), in_file=False),
        "run.py": environment.get_template("run.py.jinja").render(facts, here="Path(__file__).parent", in_file=True),
        "requirements.txt": "".join(map(_requirement, needed, map(packages.get, needed))),
    }


def _requirement(package: str, version: str | None) -> str:
    if package == "visual-depth":  # No index has it, so a bare name might fetch a stranger's package.
        return "# Install visual-depth from its checkout or its wheel.\n"
    return f"{package}=={version.partition('+')[0]}\n" if version else f"{package}\n"


def _drawn(results: Results, run: Mapping[str, Any]) -> dict[str, list[Any]]:
    samples = results.root / layout.path(layout.SAMPLES, dataset=run["settings"]["dataset"], split="evaluation")
    return (
        pl.scan_parquet(samples, glob=False)
        .select(pl.col("^(question|system|messages)$"))
        .collect()
        .to_dict(as_series=False)
    )


def verdict(results: Results, choice: Choice) -> Row | None:
    """Returns the study's row that confirms the setting, with the guarantee that was asked for."""
    if not results.is_sound(table := table_of_answers(choice)):
        return None
    keys = choice.keys if choice.stage == "methods" else {"adapted": False} | choice.keys
    rows = results.rows(table).filter("confirmed", dataset=results.dataset or ALL_TASKS, **keys).to_dicts()
    return results.provenance(table)["settings"] | rows[0] if rows else None


def _weak_subsets(results: Results, choice: Choice) -> str:
    if not results.is_sound(table := table_path("subsets")):
        return ""
    rows = results.rows(table).filter("falls_short", pl.col("dataset").is_in(results.datasets), setting=choice.label)
    return subsets_falling_short(rows.to_dicts())


def _scores(results: Results, choice: Choice) -> list[Row]:
    summary, controls = table_path(choice.stage), table_path(f"controls/{choice.stage}")
    if not (results.is_sound(summary) and results.is_sound(controls)):
        return []
    keys = ["dataset", "metric", "against"]
    base = results.rows(controls).filter(control=BASE).select(*keys, base="mean", base_n="n")
    own = results.rows(summary).filter(
        pl.col("dataset").is_in(results.datasets), ~pl.col("metric").is_in(OUTPUT_METRICS), **choice.keys
    )
    # Agreement with base is shown only where there is no truth.
    own = own.filter(pl.col("against") == pl.col("against").max().over("dataset"))
    rows = own.join(base, on=keys, maintain_order="left")
    if "retained" in rows:  # In a search a setting may answer fewer samples than base, and is compared on those.
        paired = pl.when(pl.col("retained") > 0).then(pl.col("mean") / pl.col("retained"))
        rows = rows.with_columns(base=paired.when(pl.col("n") == pl.col("base_n")).then("base"))
    return rows.to_dicts()


def _costs(results: Results, choice: Choice) -> tuple[list[Row], str | None]:
    """Returns base's costs and the setting's, if both were timed, and the machine that timed them."""
    outputs = {"costs": results.settings_job(results.dataset).costs} if choice.stage == "methods" else layout.CUT_COSTS
    if not results.is_sound(path := layout.path(outputs, model=results.model, dataset=results.dataset)):
        return [], None
    timed = {row["setting"]: row for row in results.rows(path).drop_nulls("token_ms").to_dicts()}
    label = choice.label if choice.stage == "methods" else choice.label.removesuffix("+adapter")
    return [timed[BASE], timed[label]] if label in timed else [], results.provenance(path).get("machine")


def _example_turn(asking: Mapping[str, Any], asks: bool) -> Turn:
    task = asking["task"]
    options = EXAMPLE_OPTIONS if task == "choice" else ()
    sample = Sample("", (), "{question}" * asks, options, (), "")
    return Wording.of(asking).turn(sample, forms_of(sample, task)[0])


def _code_files(entry: Any) -> list[str]:
    """Returns the user's own files of code, as the config named them."""
    if not isinstance(entry, dict | list):
        return []
    own = [entry.get("use", "").rpartition(":")[0]] if isinstance(entry, dict) else []
    within = (file for part in (entry.values() if isinstance(entry, dict) else entry) for file in _code_files(part))
    return sorted({*own, *within} - {""})


def _code(text: str) -> str:
    """Returns a span in which Markdown leaves a user's text alone."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return f"{fence}{space}{' '.join(text.splitlines())}{space}{fence}"
