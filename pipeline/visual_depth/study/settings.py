"""Each job's slice of the config. A job reruns when its slice changes, so a slice holds nothing it need not."""

import re
from typing import Any

from visual_depth.config.entries import Dataset
from visual_depth.families.checkpoint import checkpoint_files
from visual_depth.files import fingerprint
from visual_depth.names import Split
from visual_depth.scoring.metric import metric_files
from visual_depth.spec import jobs
from visual_depth.study.study import Pair, Study

# The keys of a dataset that change neither its draw nor what is stored with it.
NOT_OF_THE_DRAW = {"stage_limits", "max_new_tokens", "stages"}


def for_model(study: Study, name: str) -> jobs.Download:
    model = study.models[name]
    origin = model.entry.model_dump(include={"source", "revision"})
    return jobs.Download(model=name, **origin, layers=model.layers, fingerprint=model.fingerprint)


def for_samples(study: Study, name: str, split: Split) -> jobs.Draw:
    dataset = study.datasets[name]
    # Only an evaluation that takes all that training leaves depends on how much training takes.
    left_out = NOT_OF_THE_DRAW | ({"train_limit"} if split == "evaluation" and dataset.entry.limit else set())
    return jobs.Draw(
        entry=Dataset(**dataset.entry.model_dump(exclude=left_out)),
        split=split,
        task=dataset.survey.task,
        seed=study.config.seed,
        fingerprint=dataset.fingerprints[split],
        reading=2 if dataset.survey.reading.revised else 1,
    )


def for_shard(study: Study, pair: Pair, stage: str, shard: int) -> jobs.Shard:
    samples = study.shards(pair.dataset, stage)[shard]
    values: dict[str, Any] = _on_model(study, pair) | {"samples": (samples.start, samples.stop)}
    if stage == "geometry":
        return jobs.Shard(**values)
    values["max_new_tokens"] = study.datasets[pair.dataset].max_new_tokens
    if stage == "teacher":
        values["max_new_tokens"] = min(values["max_new_tokens"], study.config.recovery.max_target_tokens)
    if stage in ("substitution", "reasoning", "decoding"):
        values |= getattr(study.config, stage).model_dump()
    if stage == "calibration":
        values["max_new_tokens"] = 1
    if stage == "methods":
        values["methods"] = study.methods(pair).settings
    if stage not in ("substitution", "teacher", "calibration", "methods"):
        values["cuts"] = study.cuts(pair.model, stage)
    settings = jobs.SETTINGS_OF[jobs.GENERATING_RULES[stage]](**values)
    assert isinstance(settings, jobs.Shard)
    return settings


def for_prompts(study: Study, pair: Pair) -> jobs.Generating:
    """Enough to word every prompt of the pair."""
    length = study.datasets[pair.dataset].max_new_tokens
    return jobs.Generating(**_on_model(study, pair), samples=(0, 0), max_new_tokens=length)


def for_measuring(study: Study, pair: Pair) -> jobs.Measuring:
    return jobs.Measuring(**_on_pair(study, pair), keep_activations=study.config.geometry.keep_activations)


def for_adapter(study: Study, pair: Pair, name: str) -> jobs.Distilling:
    """`name` is its folder's. A cut's adapter serves recovery and the methods alike."""
    training = study.config.recovery.model_dump(exclude={"cuts", "max_target_tokens"})
    if cut := re.fullmatch(r"cut-(\d+)", name):
        return jobs.Distilling(**_on_model(study, pair), **training, cut=int(cut[1]))
    setting = next(setting for setting in study.methods(pair).settings if setting.adapter == name)
    return jobs.Distilling(**_on_model(study, pair), **training, setting=setting)


def for_method_costs(study: Study, pair: Pair) -> jobs.Pricing:
    return jobs.Pricing(
        **_on_model(study, pair), **study.config.cost.model_dump(), methods=study.methods(pair).settings
    )


def for_cost(study: Study, pair: Pair) -> jobs.Costing:
    return jobs.Costing(**_on_model(study, pair), **study.config.cost.model_dump(), cuts=study.cuts(pair.model, "cost"))


def for_scoring(study: Study) -> jobs.Scoring:
    section = study.config.scoring
    return jobs.Scoring(**section.model_dump(), fingerprint=fingerprint(checkpoint_files(section.embedder)))


def for_tables(study: Study, stage: str | None) -> jobs.Tabling:
    tolerance = study.config.geometry.tolerance if stage == "geometry" else None
    return jobs.Tabling(stage=stage, seed=study.config.seed, tolerance=tolerance)


def for_recommendation(study: Study) -> jobs.Recommending:
    section = study.config.recommendation
    files = fingerprint(metric_files(section.metric))
    return jobs.Recommending(**section.model_dump(), seed=study.config.seed, fingerprint=files)


def for_claims(study: Study) -> jobs.Judging:
    return jobs.Judging(seed=study.config.seed, tolerance=study.config.geometry.tolerance)


def for_report(study: Study) -> jobs.Reporting:
    promise = study.config.recommendation.model_dump(include={"retain", "confidence", "looks", "minimise"})
    return jobs.Reporting(stages=study.stages, left_out=study.left_out, **promise)


def _on_pair(study: Study, pair: Pair) -> dict[str, Any]:
    return {**pair._asdict(), "task": study.datasets[pair.dataset].survey.task, "seed": study.config.seed}


def _on_model(study: Study, pair: Pair) -> dict[str, Any]:
    loading = study.models[pair.model].entry.model_dump(include=set(jobs.Loading.model_fields))
    return _on_pair(study, pair) | {"loading": loading} | study.datasets[pair.dataset].wording.settings
