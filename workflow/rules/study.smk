"""The study that the config describes, and the machine that it runs on."""

import os
import sys
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from pathlib import Path

from snakemake.cli import parse_args
from snakemake_executor_plugin_submitit import cancel_abandoned_runs
from visual_depth.config.files import DEMO, over_the_demo, parse_config
from visual_depth.errors import InputError
from visual_depth.locks import lock
from visual_depth.names import CONFIG_VARIABLE
from visual_depth.paper.stages import notices
from visual_depth.study.study import Study
from visual_depth.workflow import preflight
from visual_depth.workflow.jobs import Jobs
from visual_depth.workflow.resources import Site
from visual_depth.workflow.sharing import record_needs
from visual_depth.workflow.status import Freshness
from visual_depth.workflow.work import keep_what_still_serves
from visual_depth.workflow.workers import JobFailed


@contextmanager
def readable_errors():
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")
    except JobFailed:
        sys.exit(1)


with readable_errors():
    own = workflow.config_settings.overwrite_config if workflow.overwrite_configfiles else config
    values = deepcopy(over_the_demo(own))
    study = Study(parse_config(values, origin=str(["config.yaml", *workflow.overwrite_configfiles][-1])))
    # Snakemake has merged the user's file into all of the demo's. Cluster jobs are handed `config`, so it must hold
    # just what was validated.
    config.clear()
    config.update(values)
    if workflow.is_main_process:
        preflight.check_config(study)

jobs = Jobs(study)
freshness = Freshness(jobs)
until_the_end = ExitStack()
# The workflow does not know its executor yet. Only a number of jobs can mean a cluster, and then the command tells.
on_cluster = workflow.remote_exec or (workflow.nodes and parse_args(sys.argv[1:])[1].executor not in (None, "local"))
site = Site(local=not on_cluster, cores=workflow.resource_settings.cores)
if any(model.endpoint for model in study.config.models):
    workflow.register_resource("servers", 1)
if site.local:
    for name, amount in (("gpu", max(1, len(site.gpus))), ("mem_mb", site.memory_mb)):
        if name not in workflow.global_resources:
            workflow.register_resource(name, amount)


def at(path):
    return f"{jobs.root}/{path}"


def job_of(output):
    with readable_errors():
        return jobs.making(str(output).removeprefix(at("")))


def record_own_needs():
    if workflow.is_main_process and not workflow.dryrun:
        with suppress(OSError):  # Nothing can clean a folder that is only read.
            record_needs(jobs, Path(os.environ.get(CONFIG_VARIABLE) or [DEMO, *workflow.overwrite_configfiles][-1]))


def jobs_to_run():
    return [job_of(job.output[0]) for job in workflow.dag.needrun_jobs() if job.output]
