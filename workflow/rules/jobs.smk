"""A Snakemake rule for each of `visual_depth.workflow.jobs.RULES`. `snakemake --list-rules` names them."""

import logging
import os
import re
from pathlib import Path
from threading import Lock

from visual_depth.paper.geometry import Activations
from visual_depth.study import layout
from visual_depth.study.job import DETAIL
from visual_depth.study.model import OnModel
from visual_depth.workflow import gpus
from visual_depth.workflow.jobs import RULES, WILDCARDS
from visual_depth.workflow.work import needs_model
from visual_depth.workflow.workers import Task, Workers

workflow.global_wildcard_constraints(**WILDCARDS)


def job_for(own, wildcards):
    return job_of(layout.path(own.outputs, **wildcards))


def inputs_for(own):
    """Here footers take the place of dates: an outdated job is forced, and a settled one is left."""

    def named(wildcards):
        job, mark = job_for(own, wildcards), str
        if workflow.is_main_process and workflow.dag is not None:
            with readable_errors():
                settled = freshness.is_settled(job)
            if not settled:
                workflow.dag.forcefiles.update(filter(os.path.exists, map(at, job.outputs.values())))
            elif not (workflow.dag_settings.forcerun or workflow.dag_settings.forcetargets):
                mark = ancient
        return {name: [mark(at(path)) for path in paths] for name, paths in job.inputs.items()}

    return unpack(named)


def outputs_for(own):
    def marked(name, path):
        if own.job is Activations and not study.config.geometry.keep_activations:
            return temp(path)
        if name == "png":
            return report(path, category="Figures", labels={"figure": Path(path).stem})
        return report(path, category="Report") if name == "page" else path

    return {name: marked(name, at(path)) for name, path in own.outputs.items()}


def log_for(own, suffix):
    wildcards = re.findall(r"\{\w+\}", next(iter(own.outputs.values())))
    return at("/".join(["logs", own.name, *wildcards]) + suffix)


def settings_for(own):
    """By these a cluster's run knows the jobs that an earlier one left running."""
    return lambda wildcards: [job_for(own, wildcards).version, job_for(own, wildcards).model_dump_json()]


def threads_for(own):
    if own.job.cores == "one":
        return 1
    return lambda wildcards: site.threads(study.models[wildcards.model], alone=own.job.cores == "all")


def resources_for(own):
    if not issubclass(own.job, OnModel):
        memory = lambda wildcards, attempt: site.memory(own.job.megabytes, attempt)
        return {"mem_mb": memory, "runtime": own.job.minutes, "gpu": 0}
    default_resources = workflow.resource_settings._parsed_default_resources
    # Looking into the reply store takes time, which only pays where a job would wait for a GPU.
    worth_asking = workflow.is_main_process and (site.gpus or not site.local)

    def resource(name):
        def value(wildcards, **given):
            loads = not worth_asking or given["attempt"] > 1 or needs_model(job_for(own, wildcards))
            request = site.request(study.models[wildcards.model], own.job.minutes, given["attempt"], loads)
            # What only another model sets must not hide the profile's default from this one.
            return request[name] if name in request else default_resources.get(name).evaluate(wildcards, **given).value

        return value

    overridden = {name for model in study.config.models for name in model.resources}
    overridden |= {"servers" for model in study.config.models if model.endpoint}
    return {name: resource(name) for name in {"gpu", "mem_mb", "runtime", "budget_mb", *overridden}}


def workers(made=[], lock=Lock()):
    """Made when the first job needs them, so that a dry run starts none."""
    with lock:
        if not made:
            cores = site.all_cores if site.local else None
            made.append(Workers(cores, roomy=site.has_room_for(study.models.values())))
            until_the_end.callback(made[0].close)
        return made[0]


def make(output, threads, resources, log):
    job, loads = job_of(output[0]), {}
    if isinstance(job, OnModel):
        job = job.but(budget_mb=resources.budget_mb, has_gpu=bool(resources.gpu and gpus.visible()))
        if resources.gpu or not site.gpus or needs_model(job):
            loads = {"model": job.model, "gpus": resources.gpu if site.local else 0}
    files = {"making": job.output(), "log": Path(log.text), "usage": Path(log.usage)}
    kind = {"borrows": job.cores != "one", "embeds": job.embeds}
    shown = DETAIL if workflow.output_settings.verbose else logging.INFO
    workers().run(Task(job.make, threads, shown=shown, **kind, **loads, **files))


for each in RULES:

    rule:
        name:
            each.name
        localrule: each.local
        input:
            inputs_for(each),
        output:
            **outputs_for(each),
        params:
            settings=settings_for(each),
        log:
            text=log_for(each, ".log"),
            usage=log_for(each, ".tsv"),
        priority: each.job.priority
        threads: threads_for(each)
        resources:
            **resources_for(each),
        run:
            make(output, threads, resources, log)
