"""The study, and the vocabulary that the rules are written in. `visual_depth.study.jobs` knows what each job needs."""

import os
import sys
from contextlib import contextmanager

from snakemake_executor_plugin_submitit import cancel_abandoned_runs
from visual_depth.errors import InputError
from visual_depth.config.files import parse_config
from visual_depth.store.schemas import VARIANT_KEYS
from visual_depth.study import layout
from visual_depth.workflow import preflight
from visual_depth.config.files import without_demo_methods
from visual_depth.study.freshness import Freshness
from visual_depth.study.jobs import Jobs
from visual_depth.workflow.resources import Site
from visual_depth.study.stock import keep_what_still_serves, needs_model
from visual_depth.study.study import Study


@contextmanager
def readable_errors():
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")


with readable_errors():
    own = workflow.config_settings.overwrite_config if workflow.overwrite_configfiles else config
    values = without_demo_methods(config, own)
    study = Study(parse_config(values, origin=str(["config.yaml", *workflow.overwrite_configfiles][-1])))
    if workflow.is_main_process:
        preflight.check_config(study)

jobs = Jobs(study)
freshness = Freshness(jobs)
RESULTS = jobs.root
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
    adapter="[^/]+",


def at(path):
    return f"{RESULTS}/{path}"


def files(outputs):
    return {name: at(path) for name, path in outputs.items()}


def job_for(outputs, wildcards):
    with readable_errors():
        return jobs.making(layout.path(outputs, **wildcards))


def inputs_for(outputs):
    """A rule's named inputs. Here footers take the place of dates: an outdated job is forced, a settled one left."""

    def named(wildcards):
        job, mark = job_for(outputs, wildcards), str
        if workflow.is_main_process and workflow.dag is not None:
            with readable_errors():
                settled = freshness.is_settled(job)
            if not settled:
                workflow.dag.forcefiles.update(filter(os.path.exists, files(job.outputs).values()))
            elif not (workflow.dag_settings.forcerun or workflow.dag_settings.forcetargets):
                mark = ancient
        return {name: [mark(at(path)) for path in paths] for name, paths in job.inputs.items()}

    return unpack(named)


def arguments_for(outputs):
    return lambda wildcards: job_for(outputs, wildcards).arguments


def jobs_to_run():
    outputs = (job.output[0] for job in workflow.dag.needrun_jobs() if job.output)
    return [jobs.making(output.removeprefix(at(""))) for output in outputs]


COMMAND = "{PYTHON:q} -m visual_depth.stages {params.job:q} --log {log:q}"
MODEL_COMMAND = COMMAND + " --budget-mb {resources.budget_mb}" + (" --gpus {resources.gpu}" if site.local else "")


def model_threads(alone=False):
    return lambda wildcards: site.threads(study.models[wildcards.model], alone)


def cpu_job(megabytes=4000, minutes=60):
    return {"mem_mb": lambda wildcards, attempt: site.memory(megabytes, attempt), "runtime": minutes, "gpu": 0}


def model_job(outputs):
    default_resources = workflow.resource_settings._parsed_default_resources
    # Looking into the reply store takes time, which only pays where a job would wait for a GPU.
    worth_asking = workflow.is_main_process and (site.gpus or not site.local)

    def resource(name):
        def value(wildcards, **given):
            job = job_for(outputs, wildcards)
            loads = not worth_asking or given["attempt"] > 1 or needs_model(job)
            request = site.request(study.models[wildcards.model], job.rule, given["attempt"], loads)
            # What only another model sets must not hide the profile's default from this one.
            return request[name] if name in request else default_resources.get(name).evaluate(wildcards, **given).value

        return value

    overridden = {name for model in study.config.models for name in model.resources}
    return {name: resource(name) for name in {"gpu", "mem_mb", "runtime", "budget_mb", *overridden}}
