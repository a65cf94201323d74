"""The study, and the vocabulary that the rules are written in."""

import json
import re
import sys
from contextlib import contextmanager
from pathlib import Path

from snakemake_executor_plugin_submitit import cancel_abandoned_runs
from visual_depth.errors import InputError
from visual_depth.spec.config import parse_config
from visual_depth.store.schemas import VARIANT_KEYS
from visual_depth.store.versions import RULE_VERSIONS
from visual_depth.study import preflight, settings
from visual_depth.study.resources import Site
from visual_depth.study.study import Pair, Study


@contextmanager
def readable_errors():
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")


with readable_errors():
    study = Study(parse_config(config, origin=str(["config.yaml", *workflow.overwrite_configfiles][-1])))
    if workflow.is_main_process:
        preflight.check_config(study)

# The scheduler's own chatter would bury the stages' progress lines.
logger.addFilter(lambda record: not re.match(r"Select jobs to|Execute \d+ jobs", str(record.msg)))

RESULTS = Path(study.config.results).expanduser()
PYTHON = sys.executable
# The executor is not known yet. Like the scheduler, we tell a cluster by its number of nodes.
site = Site(local=workflow.nodes is None and not workflow.remote_exec, cores=workflow.resource_settings.cores)
if site.local:
    for name, amount in (("gpu", max(1, len(site.gpus))), ("mem_mb", site.memory_mb)):
        if name not in workflow.global_resources:
            workflow.register_resource(name, amount)


wildcard_constraints:
    model="[^/]+",
    dataset="[^/]+",
    stage="|".join(VARIANT_KEYS),
    split="evaluation|training",
    shard=r"\d+",
    cut=r"\d+",


def at(path):
    return f"{RESULTS}/{path}"


def table(name):
    return at(f"tables/{name}.parquet")


def pair_of(wildcards):
    return Pair(wildcards.model, wildcards.dataset)


def shards(folder, pair, stage):
    count = len(study.shards(pair.dataset, stage))
    return [at(f"{folder}/{pair.model}/{pair.dataset}/{shard}.parquet") for shard in range(count)]


def per_pair(folder, *stages):
    return [at(f"{folder}/{pair.model}/{pair.dataset}.parquet") for pair in study.pairs(*stages)]


def taking_part(stage):
    """The pairs of a stage whose table or figure was asked for."""
    if not study.pairs(stage):
        sys.exit(f"error: no model and dataset take part in {stage}. See `stages`, `train_limit` and `task`.")
    return study.pairs(stage)


def sliced(module, slice_of):
    """A rule's params: its slice of the config and its version. Snakemake reruns the rule when they change."""
    return lambda wildcards: json.dumps({**slice_of(wildcards), "version": RULE_VERSIONS[module]}, sort_keys=True)


def command(module):
    return (
        f"{{PYTHON:q}} -m visual_depth.stages {module} --settings {{params.settings:q}} --root {{RESULTS:q}} "
        "--log {log:q} --input {input:q} --output {output:q}"
    )


def model_command(module):
    return command(module) + " --budget-mb {resources.budget_mb}" + (" --gpus {resources.gpu}" if site.local else "")


def model_threads(alone=False):
    return lambda wildcards: site.threads(study.models[wildcards.model], alone)


def cpu_job(megabytes=4000, minutes=60):
    return {"mem_mb": lambda wildcards, attempt: site.memory(megabytes, attempt), "runtime": minutes, "gpu": 0}


def model_job(rule):
    default_resources = workflow.resource_settings._parsed_default_resources

    def resource(name):
        def value(wildcards, **job):
            request = site.request(study.models[wildcards.model], rule, job["attempt"])
            # What only another model sets must not hide the profile's default from this one.
            return request[name] if name in request else default_resources.get(name).evaluate(wildcards, **job).value

        return value

    overridden = {name for model in study.config.models for name in model.resources}
    return {name: resource(name) for name in {"gpu", "mem_mb", "runtime", "budget_mb", *overridden}}
