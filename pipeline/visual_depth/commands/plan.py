"""Before a run: `plan` prints what a study will take, `preview` its first samples, and `prefetch` downloads for it."""

import json
import re
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import indent

from tabulate import tabulate

from visual_depth.config.files import load_config
from visual_depth.data import sources
from visual_depth.data.images import open_image
from visual_depth.data.prompts import REPLY_STARTS, asks_for, forms_of
from visual_depth.data.sample import Sample
from visual_depth.data.sources import read_samples
from visual_depth.errors import InputError, nearest
from visual_depth.families.checkpoint import fetch, locate
from visual_depth.paper.stages import notices
from visual_depth.scoring.default_metric import REFERENCES_READ, Reference, default_metric
from visual_depth.scoring.metric import check_metric, named_metric
from visual_depth.study.study import Study, StudyDataset
from visual_depth.workflow.expected_time import expected_time
from visual_depth.workflow.gpu_hours import gpu_hours, in_words
from visual_depth.workflow.jobs import Jobs
from visual_depth.workflow.migrate import migrate
from visual_depth.workflow.preflight import check_config, load_metrics
from visual_depth.workflow.work import TEXT_TOKENS, USUAL_IMAGE_TOKENS, Work, WorkLeft

HEADERS = ("stage", "model", "model jobs", "generations", "stored", "new", "disk GB", "device GB")
# A terminal would act on these, where it should show them.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plan(config: Path | None, no_timing: bool = False) -> None:
    study = Study(load_config(config))
    check_config(study)
    jobs = Jobs(study)
    migrate(jobs.root)
    with TemporaryDirectory() as scratch:
        left = WorkLeft(jobs, Path(scratch))
        _print_work(left.by_stage_and_model(), any(not each.endpoint for each in study.config.models))
        print(*notices(study), sep="\n", flush=True)
        with suppress(KeyboardInterrupt):
            for line in chain(in_words(gpu_hours(left)), expected_time(left, may_ask=not no_timing)):
                print(line, flush=True)


def _print_work(lines: list[tuple[str, str, Work]], any_is_local: bool) -> None:
    total = sum((work for _, _, work in lines), Work())
    rows = [(stage, model, *vars(work).values()) for stage, model, work in [*lines, ("total", "", total)]]
    print(tabulate(rows, HEADERS, floatfmt=",.2f", intfmt=",", disable_numparse=[1]))
    print(f"\n{total.stored:,} stored, {total.new:,} new. What several stages ask for, such as base, is computed once.")
    if any_is_local:
        print(
            f"Sizes are estimates, for prompts of {TEXT_TOKENS} text tokens and one image of the model's "
            f"`image_tokens` ({USUAL_IMAGE_TOKENS} if not stated).\nDevice memory is the least that a job needs on "
            "GPUs; sweeps use what else is free."
        )


def prefetch(config: Path | None) -> None:
    study = Study(load_config(config))
    check_config(study)
    for model in study.models.values():
        model.check_against_checkpoint()
    for name, model in study.models.items():
        if not model.entry.endpoint:
            print(f"model {name}: {locate(model.entry.source, model.entry.revision).weights}")
        for other in (each.entry for each in model.other_models):
            print(f"model {other.source}: {locate(other.source, other.revision).weights}")
    print(f"embedder: {fetch(study.config.scoring.embedder, None)}")
    load_metrics(study)
    for name, dataset in study.datasets.items():
        sources.prefetch(dataset.entry)
        print(f"dataset {name}: ready")
    print("Jobs can now run with HF_HUB_OFFLINE=1.")


def preview(config: Path | None, dataset: str | None, samples: int) -> None:
    study = load_config(config)
    entries = {entry.name: entry for entry in study.datasets}
    if dataset and dataset not in entries:
        raise InputError(f"--dataset: there is no '{dataset}'; the nearest is '{nearest(dataset, entries)}'")
    if samples < 0:
        raise InputError("--samples cannot be negative")
    for name in [dataset] if dataset else entries:
        source = StudyDataset(entries[name], study.seed)
        check_metric(study.recommendation.metric, [source.survey.task], study.metrics_of)
        metric = named_metric(study.recommendation.metric, source.survey.task)
        said = f"Metric: {metric}, as the config says." if metric else _default_metric(source)
        _show(f"{source.survey.describe(name)}\n  {said}")
        for sample in islice(read_samples(source.entry, study.seed, "evaluation"), samples):
            _show(indent(_described(sample, source), "  "))


def _default_metric(source: StudyDataset) -> str:
    """Says which metric will judge the settings, and why. Without truths, any logged replies stand in for base's."""
    task, records = source.survey.task, sources.drawn_records(source.entry, source.seed)
    answered = [record for record in records if record.answers]
    references = [
        Reference(text, asks_for(f"{source.wording.system or record.system or ''} {record.question} {asked}"))
        for asked in [source.entry.own_question or ""]
        for record in (answered or records)[:REFERENCES_READ]
        if (text := record.answers[0] if answered else record.logged_reply)
    ]
    metric, reason = default_metric(references, bool(answered), task, source.entry.format)
    if answered or task in ("choice", "benchmark"):
        return f"Metric: {metric}, since {reason}."
    if references:
        return f"Metric: {metric} if {reason}, as the logged ones are."
    return f"Metric: {metric} if {reason}, and else json_fields, box_iou or edit_similarity, as they call for."


def _show(text: str) -> None:
    print(CONTROLS.sub(lambda control: repr(control[0])[1:-1], text), end="\n\n")


def _described(sample: Sample, source: StudyDataset) -> str:
    entry, wording = source.entry, source.wording
    try:
        sizes = ["{} x {}".format(*open_image(data).size) for data in sample.images]
    except InputError as error:
        raise InputError(f"dataset '{entry.name}', sample '{sample.id}': {error}") from None
    lines = [f"Sample {sample.id}" + (f" ({sample.subset})" if sample.subset else "")]
    if system := wording.system or sample.system:
        lines += ["  system:", _quoted(system)]
    for role, parts in sample.messages[:-1]:
        lines += [f"  earlier, {role}:", _quoted("\n".join(part or "(an image)" for part in parts))]
    lines.append(f"  images: {', '.join(sizes) or 'none'}")
    for form in forms_of(sample, source.survey.task):
        lines += [f"  prompt ({form}):", _quoted(wording.text(sample, form))]
        if form in REPLY_STARTS:
            lines.append(f"  the reply starts with: {REPLY_STARTS[form]}")
    if fields := [name for name in json.loads(sample.request or "{}") if name not in ("messages", "model")]:
        lines.append(f"  the request's fields: {', '.join(fields)}")
    if sample.max_new_tokens:
        lines.append(f"  the reply has at most {sample.longest_reply(source.max_new_tokens)} tokens")
    lines.append(f"  truth: {', '.join(map(repr, sample.truth)) or 'none'}")
    return "\n".join(lines)


def _quoted(text: str) -> str:
    return indent(text, "    | ", lambda _: True)
