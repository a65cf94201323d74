"""Gives the rules in `workflow/rules` their files, settings and resources from the study's config."""

import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from snakemake.cli import parse_args
from snakemake.io import ancient, report
from snakemake.resources import Resources

from visual_depth.config.files import over_the_demo, parse_config
from visual_depth.errors import InputError
from visual_depth.files import digest_of
from visual_depth.paper.geometry import Activations
from visual_depth.study import layout
from visual_depth.study.study import Pair, Study
from visual_depth.workflow import preflight
from visual_depth.workflow.jobs import RULES, WILDCARDS, Jobs
from visual_depth.workflow.resources import Site
from visual_depth.workflow.run import Run, readable_errors
from visual_depth.workflow.work import needs_model

# Snakemake calls such a function with a job's wildcards.
OfWildcards = Callable[..., Any]
WILDCARD = re.compile(r"\{(\w+)\}")


class Steps:
    """The study as its rules see it. A `rule` is the name of one of them, and a path is under the results folder."""

    _known: ClassVar[dict[str, "Steps"]] = {}

    @classmethod
    def of(cls, workflow: Any, config: Mapping[str, Any]) -> "Steps":
        """Returns one object for each config, although Snakemake reads a module again at each `use rule`."""
        files = [str(each) for each in workflow.overwrite_configfiles or workflow.configfiles]
        values = config or workflow.config_settings.overwrite_config
        with readable_errors():
            study = Study(parse_config(over_the_demo(values), origin=files[-1] if files else "the module's config"))
            if (key := digest_of([id(workflow), study.config.model_dump_json()])) not in cls._known:
                cls._known[key] = cls(workflow, study, Path(files[-1] if files else workflow.main_snakefile))
        return cls._known[key]

    def __init__(self, workflow: Any, study: Study, config_file: Path) -> None:
        self._workflow, self._study, self._jobs, self.config = workflow, study, Jobs(study), study.config
        if workflow.is_main_process:
            preflight.check_config(study)
        self._site = _site_of(workflow, study)
        self._run = Run(workflow, self._jobs, self._site, config_file)
        self.make = self._run.make

    def targets(self, wildcards: Any) -> list[str]:
        return list(map(self._at, self._jobs.targets))

    def activation_shards(self, wildcards: Any) -> list[str]:
        with readable_errors():
            if (pair := Pair(wildcards.model, wildcards.dataset)) not in self._study.pairs:
                raise InputError(f"the study has no model '{pair.model}' with a dataset '{pair.dataset}'")
        return list(map(self._at, Activations.files(self._study, pair, layout.ACTIVATIONS)))

    def inputs(self, rule: str, **patterns: str) -> OfWildcards:
        """Returns an input function, which gives by each name the files that match its pattern and that the job needs.

        Their dates do not count, since a job's outputs record the checksums of its inputs.
        """

        def named(wildcards: Any) -> dict[str, list[str]]:
            job = self._job(rule, wildcards)
            found = {
                name: [path for path in job.all_inputs if PurePosixPath("/", path).match("/" + WILDCARD.sub("*", each))]
                for name, each in patterns.items()
            }
            assert set(job.all_inputs) == {path for paths in found.values() for path in paths}, f"{rule} lacks an input"
            forced = self._workflow.dag_settings.forcerun or self._workflow.dag_settings.forcetargets
            # Snakemake passes over a job whose inputs are all ancient when they are remade, even a forced one.
            mark = str if self._run.will_force(job) or forced else ancient
            return {name: [mark(self._at(path)) for path in paths] for name, paths in found.items()}

        return named

    def result(self, path: str) -> str:
        """Returns an output's path. It constrains its own wildcards, as a global constraint would bind users' too."""
        return self._at(WILDCARD.sub(lambda name: f"{{{name[1]},{WILDCARDS[name[1]]}}}", path))

    def figure(self, path: str) -> Any:
        """Returns the path of a figure that `snakemake --report` shows."""
        return report(self.result(path), category="Figures", labels={"figure": Path(path).stem})

    def logs(self, stem: str) -> dict[str, str]:
        """Returns the paths of a job's messages, and of its time and memory."""
        return {"text": self.result(f"{stem}.log"), "usage": self.result(f"{stem}.tsv")}

    def settings(self, rule: str) -> OfWildcards:
        """Returns a function that gives the part of the config that a job's results depend on."""
        return lambda wildcards: self._job(rule, wildcards).signature

    def threads(self, rule: str) -> OfWildcards:
        """Returns a function that gives a job a share of the cores, or all of them if it times replies."""
        alone = RULES[rule].job.cores == "all"
        return lambda wildcards: self._site.threads(self._study.models[wildcards.model], alone)

    def memory(self, megabytes: int) -> OfWildcards:
        """Returns a function that gives a job this memory, and more at each retry."""
        return lambda wildcards, attempt: self._site.memory(megabytes, attempt)

    def resources_of_model(self, rule: str, minutes: int) -> dict[str, OfWildcards]:
        """Returns the GPUs, memory and time of a job that loads its model. The `minutes` are those of a 7B model."""
        site, models = self._site, self._study.models
        defaults = Resources.from_mapping(self._workflow.resource_settings.default_resources or {})
        # Looking into the reply store takes time, which only pays where a job would wait for a GPU.
        worth_asking = self._workflow.is_main_process and (site.gpus or not site.local)

        def resource(name: str) -> OfWildcards:
            def value(wildcards: Any, **given: Any) -> Any:
                loads = not worth_asking or given["attempt"] > 1 or needs_model(self._job(rule, wildcards))
                request = site.request(models[wildcards.model], minutes, given["attempt"], loads)
                # What only another model sets must not hide the profile's default from this one.
                return request[name] if name in request else defaults.get(name).evaluate(wildcards, **given).value

            return value

        own = {name for model in self.config.models for name in model.resources}
        own |= {"servers" for model in self.config.models if model.endpoint}
        return {name: resource(name) for name in sorted({"gpu", "mem_mb", "runtime", "budget_mb", *own})}

    def _job(self, rule: str, wildcards: Any) -> Any:
        with readable_errors():
            return self._jobs.making(layout.path(RULES[rule].outputs, **wildcards))

    def _at(self, path: str) -> str:
        return f"{self._jobs.root}/{path}"


def _site_of(workflow: Any, study: Study) -> Site:
    """Returns where the jobs run, and tells Snakemake how much of each resource there is."""
    # The workflow does not know its executor yet. Only a number of jobs can mean a cluster, and then the command tells.
    on_cluster = workflow.remote_exec or (
        workflow.nodes and parse_args(sys.argv[1:])[1].executor not in (None, "local")
    )
    site = Site(local=not on_cluster, cores=workflow.resource_settings.cores)
    amounts = {"gpu": max(1, len(site.gpus)), "mem_mb": site.memory_mb} if site.local else {}
    for name in amounts.keys() - workflow.global_resources.keys():
        workflow.register_resource(name, amounts[name])
    if any(model.endpoint for model in study.config.models):
        workflow.register_resource("servers", 1)
    return site
