"""A study's jobs run one after another in this process, as the workflow would choose them, without Snakemake."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

from visual_depth.backends import loading
from visual_depth.backends.backend import Timing
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.local import LocalModel
from visual_depth.config.files import parse_config
from visual_depth.requests import Reply
from visual_depth.study.model import drop_model
from visual_depth.study.study import Study
from visual_depth.workflow.jobs import Jobs
from visual_depth.workflow.status import Freshness
from visual_depth.workflow.work import keep_what_still_serves


def jobs_of(config):
    return Jobs(Study(parse_config(config)))


def outdated(config, *targets):
    """The jobs that must run, each after those that it needs."""
    jobs, found = jobs_of(config), {}
    freshness = Freshness(jobs)

    def visit(path):
        job = jobs.making(path)
        if job.output() not in found and freshness.why_outdated(path):
            for each in job.all_inputs:
                visit(each)
            found[job.output()] = job

    for target in targets:
        visit(target)
    return list(found.values())


def make(config, *targets):
    """Gives the models loaded, and the layer calls and tokens that the decoder ran."""
    to_run = outdated(config, *targets)
    keep_what_still_serves(to_run, Freshness(jobs_of(config)))
    with counting() as counts:
        for job in to_run:
            job.make()
    return counts


@contextmanager
def counting():
    counts, run_layer, load_model = Counter(), Decoder.run_layer, loading.load_model

    def counted_layer(decoder, layer, hidden, *more, **options):
        counts.update(calls=1, tokens=hidden.shape[:-1].numel())
        return run_layer(decoder, layer, hidden, *more, **options)

    def counted_load(*arguments, **options):
        counts.update(loads=1)
        return load_model(*arguments, **options)

    drop_model()
    with patch.object(Decoder, "run_layer", counted_layer), patch.object(loading, "load_model", counted_load):
        yield counts


def steady_clock(ms=()):
    """Times each setting at its `ms`, and any other at 100, without running it."""

    def time(model, request, methods):
        reply = Reply([[1] * request.strategy.max_new_tokens], [""], 1, 1)
        return {method: Timing(reply, dict(ms).get(method, 100), 50) for method in methods}

    return patch.object(LocalModel, "time", time)
