"""Each job's slice of the config. A job reruns when its slice changes, so a slice holds nothing it need not."""

from typing import Any

from visual_depth.spec.names import Split
from visual_depth.study.fingerprints import fingerprint
from visual_depth.study.sources import checkpoint_files
from visual_depth.study.study import Pair, Study
from visual_depth.verdicts.metric import metric_files

Settings = dict[str, Any]
# Left out at their defaults, so that samples stored before these keys existed stay current.
LATER_KEYS = {"benchmark", "columns", "images", "answers_are", "template", "system"}


def for_model(study: Study, name: str) -> Settings:
    model = study.models[name]
    origin = model.entry.model_dump(include={"source", "revision"})
    return {"model": name, **origin, "layers": model.layers, "fingerprint": model.fingerprint}


def for_samples(study: Study, name: str, split: Split) -> Settings:
    dataset = study.datasets[name]
    keys = {"name", "format", "source", "revision", "subsets", "task", "prompt", "limit", "size"}
    # Only an evaluation that takes all that training leaves depends on how much training takes.
    if split == "training" or dataset.entry.limit is None:
        keys.add("train_limit")
    return {
        "entry": dataset.entry.model_dump(include=keys)
        | dataset.entry.model_dump(include=LATER_KEYS, exclude_defaults=True),
        **({"reading": 2} if dataset.survey.reading.revised else {}),
        "split": split,
        "task": dataset.survey.task,
        "seed": study.config.seed,
        "fingerprint": dataset.fingerprints[split],
    }


def for_pair(study: Study, pair: Pair) -> Settings:
    return {**pair._asdict(), "task": study.datasets[pair.dataset].survey.task, "seed": study.config.seed}


def for_model_job(study: Study, pair: Pair) -> Settings:
    loading = study.models[pair.model].entry.model_dump(include={"dtype", "device", "processor"})
    return for_pair(study, pair) | {"loading": loading} | study.datasets[pair.dataset].wording.settings


def for_shard(study: Study, pair: Pair, stage: str, shard: int) -> Settings:
    samples = study.shards(pair.dataset, stage)[shard]
    settings = for_model_job(study, pair) | {"samples": [samples.start, samples.stop]}
    if stage == "geometry":
        return settings
    settings["max_new_tokens"] = study.datasets[pair.dataset].max_new_tokens
    if stage == "teacher":
        settings["max_new_tokens"] = min(settings["max_new_tokens"], study.config.recovery.max_target_tokens)
    if stage in ("substitution", "reasoning", "decoding"):
        settings |= getattr(study.config, stage).model_dump()
    if stage not in ("substitution", "teacher"):
        settings["cuts"] = study.cuts(pair.model, stage)
    return settings


def for_measuring(study: Study, pair: Pair) -> Settings:
    return for_pair(study, pair) | {"keep_activations": study.config.geometry.keep_activations}


def for_adapter(study: Study, pair: Pair, cut: int) -> Settings:
    training = study.config.recovery.model_dump(exclude={"cuts", "max_target_tokens"})
    return for_model_job(study, pair) | training | {"cut": cut}


def for_cost(study: Study, pair: Pair) -> Settings:
    return for_model_job(study, pair) | study.config.cost.model_dump() | {"cuts": study.cuts(pair.model, "cost")}


def for_scoring(study: Study) -> Settings:
    embedder = study.config.scoring.embedder
    return {"embedder": embedder, "fingerprint": fingerprint(checkpoint_files(embedder))}


def for_tables(study: Study, stage: str | None) -> Settings:
    """With no `stage`, for a table that only gathers files."""
    tolerance = {"tolerance": study.config.geometry.tolerance} if stage == "geometry" else {}
    return {"stage": stage, "seed": study.config.seed, **tolerance}


def for_recommendation(study: Study) -> Settings:
    section = study.config.recommendation
    return section.model_dump() | {
        "seed": study.config.seed,
        "fingerprint": fingerprint(metric_files(section.metric)),
    }


def for_claims(study: Study) -> Settings:
    return {"seed": study.config.seed, "tolerance": study.config.geometry.tolerance}


def for_report(study: Study) -> Settings:
    promise = study.config.recommendation.model_dump(include={"retain", "confidence"})
    return {"stages": study.stages, "left_out": study.left_out, **promise}
