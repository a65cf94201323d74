"""How long a study's model jobs will take here, from running their own requests on the first few samples."""

import json
import os
import platform
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from visual_depth.backends.cascade import answered, passes_of
from visual_depth.backends.engine.encoder import FLOPS_KEY
from visual_depth.backends.engine.instruments import timed
from visual_depth.backends.loading import load_model
from visual_depth.backends.local import LocalModel
from visual_depth.core.ask import CONTROLS
from visual_depth.core.latency import USUAL_ROUNDS
from visual_depth.data.sample import Sample
from visual_depth.data.sources import read_samples
from visual_depth.files import atomic, cache_folder, digest_of, stamp
from visual_depth.methods.method import Method
from visual_depth.names import BASE
from visual_depth.requests import Greedy, Request
from visual_depth.study.experiment import Experiment, Shard
from visual_depth.study.job import package_versions
from visual_depth.study.methods import MethodCosts
from visual_depth.study.model import OnModel
from visual_depth.study.schedules import OnSettings
from visual_depth.study.training import Distil
from visual_depth.workflow.work import REQUESTS_PER_SAMPLE, Work, WorkLeft

# Each batch is tried only if the one before took under QUICK seconds. So a GPU is timed on a batch that fills it.
BATCHES, QUICK = (1, 4, 16), 1.5
MOST_REQUESTS = 36
# A training example's two passes, in prefills.
TRAINING = 3
# A whole reply's time in the decoder, in prefills.
WHOLE_REPLY = 3


@dataclass(frozen=True)
class Seconds:
    """The part of a job's time that it shares with the other jobs on its samples, and the rest."""

    tower: float
    decoder: float

    @property
    def whole(self) -> float:
        return self.tower + self.decoder


class Expected(NamedTuple):
    parts: dict[str, float]
    """The seconds, by the stage, or by what a comparison of settings spends them on."""
    more_at_most: float = 0
    """The seconds that a search would take beyond them if it used all its samples."""


def seconds_of(
    planned: Sequence[tuple[OnModel, Work]], left: WorkLeft, threads: int
) -> Iterator[tuple[bool, list[Expected]]]:
    """Yields the expected time of each of one model's jobs, run on `threads`, and whether that is a first estimate.

    A first estimate comes from base's reply to one sample. The last one times the jobs' own requests.
    """
    torch.set_num_threads(threads)
    first = planned[0][0]
    entry = left.study.models[first.model].entry
    loading = {"revision": entry.revision, "memory_gb": entry.memory_gb, **first.loading.model_dump()}
    timer = _Timer(partial(load_model, entry.source, **loading), left)
    for is_first in (True, False):
        timer.begin(extrapolates=is_first)
        expected = [timer.expected(job, work) for job, work in planned]
        yield timer.has_extrapolated, expected
        if not timer.has_extrapolated:
            return


class _Timer:
    def __init__(self, load: Callable[[], LocalModel], left: WorkLeft) -> None:
        self._load, self._left = load, left
        self._features: dict[str, tuple[Tensor, float]] = {}
        self._seen: set[str] = set()
        self._unassigned = 0.0
        self._samples: dict[str, list[Sample]] = {}
        self._paid: dict[object, float] = defaultdict(float)
        self._rates: dict[str, Seconds] = {}
        self._bases: dict[str, Seconds] = {}
        self._extrapolates = self.has_extrapolated = False

    def begin(self, extrapolates: bool) -> None:
        self._extrapolates, self.has_extrapolated = extrapolates, False
        self._paid.clear()

    @cached_property
    def _vlm(self) -> LocalModel:
        vlm = self._load()
        vlm.keep_features_in(self._vision_features)
        return vlm

    def expected(self, job: OnModel, work: Work) -> Expected:
        if isinstance(job, OnSettings):
            return self._of_schedule(job, work)
        return Expected({"timing" if isinstance(job, MethodCosts) else job.stage: self.seconds(job, work)})

    def _of_schedule(self, job: OnSettings, work: Work) -> Expected:
        """Takes a setting that goes on alone to cost half as much as base, and the stored replies to cost nothing."""
        size, base, controls = self._left.size_of_schedule(job), self._part(job, BASE).whole, self._part(job, *CONTROLS)
        every_setting = max(0, self._rate(job, job.rule, self._requests).whole - base - controls.decoder)
        parts = {
            BASE: size.base * base,
            "controls": size.controls * controls.decoder / len(CONTROLS),
            "settings": size.every_setting * every_setting + size.one_setting * base / 2,
            "timing": size.timed_rounds * base * 1.5,
        }
        unstored = min(1, work.new / max(1, size.replies(len(job.methods))))
        whole = min(job.most_seconds, sum(parts.values()) * max(unstored, bool(size.timed_rounds)))
        more = min((size.most - size.base) * base * 2, job.most_seconds - whole)
        return Expected({part: whole * each / sum(parts.values()) for part, each in parts.items() if each}, more)

    def _part(self, job: OnSettings, *controls: str) -> Seconds:
        def requests(job: OnSettings, sample: Sample) -> list[Request]:
            return [
                each.request for each in self._left.asked_by(job, [sample]) if each.columns.get("control") in controls
            ]

        return self._rate(job, " ".join(controls), requests)

    def seconds(self, job: OnModel, work: Work) -> float:
        if isinstance(job, Shard):
            generates = isinstance(job, Experiment)
            rate = self._rate(job, job.rule, self._requests) if generates else self._rate(job, "", self._prefills)
            samples = len(range(*job.samples)) * (work.new / work.generations if generates else 1)
            # The vision cache spares the tower for images that another job has seen.
            images = job.dataset, job.inputs["samples"][0], job.samples[0]
            tower = max(0.0, samples * rate.tower - self._paid[images])
            self._paid[images] += tower
            return tower + samples * rate.decoder
        rate = self._rate(job, "", self._prefills)
        if isinstance(job, Distil):
            examples = self._left.study.datasets[job.dataset].survey.training
            return TRAINING * job.epochs * examples * rate.decoder
        return USUAL_ROUNDS * rate.tower + self._left.timed_replies(job) * rate.decoder * WHOLE_REPLY

    def _rate(self, job: OnModel, kind: str, ask: Callable[[Any, Sample], list[Request]]) -> Seconds:
        """Returns the seconds of one sample. They are kept for the next plan of the same work on this machine."""
        study = self._left.study
        asked = job.model_dump(mode="json", exclude={"samples", "bar", "limit_minutes"}) if kind == job.rule else {}
        data, model = study.datasets[job.dataset], study.models[job.model]
        machine = [platform.node(), torch.get_num_threads(), os.environ.get("CUDA_VISIBLE_DEVICES"), package_versions()]
        source = [data.entry.model_dump(exclude={"limit"}), data.survey.files[:1] and stamp(data.survey.files[0])]
        key = digest_of([kind, asked, model.entry.model_dump(), model.fingerprint, source, machine])
        if key not in self._rates:
            if (memo := cache_folder() / f"seconds-{key}.json").exists():
                self._rates[key] = Seconds(**json.loads(memo.read_bytes()))
            elif self._extrapolates:
                return self._extrapolated(job, ask)
            else:
                self._rates[key] = self._measured(job, ask)
                with suppress(OSError), atomic(memo) as draft:  # A read-only home only costs time.
                    draft.write_text(json.dumps(vars(self._rates[key])))
        return self._rates[key]

    def _first_samples(self, name: str) -> list[Sample]:
        if name not in self._samples:
            study = self._left.study
            samples = read_samples(study.datasets[name].entry, study.config.seed, "evaluation")
            self._samples[name] = list(islice(samples, max(BATCHES)))
        return self._samples[name]

    def _extrapolated(self, job: OnModel, ask: Callable[[Any, Sample], list[Request]]) -> Seconds:
        """Takes each further view of an image to cost half of base's, and each further reply a share of a prefill."""
        self.has_extrapolated, sample = True, self._first_samples(job.dataset)[0]
        if job.dataset not in self._bases:
            self._bases[job.dataset] = Seconds(*self._run(self._prefills(job, sample)))
        base, requests = self._bases[job.dataset], ask(job, sample)
        prefills = (1 + len({_steps_to_the_decoder(each.method) for each in requests})) / 2
        longest = max((getattr(each.strategy, "max_new_tokens", 1) for each in requests), default=1)
        writing = (WHOLE_REPLY - 1) * (longest > 1) * (1 + (len(requests) - 1) / REQUESTS_PER_SAMPLE)
        return Seconds(base.tower * prefills, base.decoder * (prefills + writing))

    def _measured(self, job: OnModel, ask: Callable[[Any, Sample], list[Request]]) -> Seconds:
        samples = self._first_samples(job.dataset)
        for size in BATCHES:
            asked = [ask(job, sample) for sample in samples[:size]]
            tried = [request for requests in asked for request in _spread(requests)]
            tower, decoder = self._run(tried)
            if tower + decoder > QUICK or len(asked) == len(samples):
                break
        return Seconds(tower / len(asked), decoder * sum(map(len, asked)) / len(tried) / len(asked))

    def _run(self, requests: Sequence[Request]) -> tuple[float, float]:
        """Returns the seconds that the tower takes for their images, whether or not it had to run, and the rest."""
        self._seen.clear()
        known, vlm = set(self._features), self._vlm
        seconds = timed(lambda: answered(vlm.answer, requests, vlm.layers))[1] / 1000
        tower, ran = (sum(self._features[key][1] for key in keys) for keys in (self._seen, self._seen - known))
        return tower, seconds - ran

    def _requests(self, job: Experiment, sample: Sample) -> list[Request]:
        """Returns a sample's requests. Adapters may not be trained yet, so a replica stands in for each."""
        layers, asked = self._left.study.models[job.model].layers, self._left.asked_by(job, [sample])
        requests = dict.fromkeys(own for each in asked for own in passes_of(each.request, layers))
        return [replace(each, adapter=None, replica=2) if each.adapter else each for each in requests]

    def _prefills(self, job: OnModel, sample: Sample) -> list[Request]:
        return [Request(job.prompt_format.plain_turn(sample), Method(), Greedy(1))]

    def _vision_features(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        if key not in self._features:
            features, milliseconds = timed(compute)
            self._unassigned += milliseconds / 1000
            # Counting FLOPs runs the tower for the features that are asked for next, and is not repeated with them.
            seconds = 0.0 if key.endswith(FLOPS_KEY) else self._unassigned
            self._features[key] = features, seconds
            self._unassigned -= seconds
        self._seen.add(key)
        return self._features[key][0]


def _spread(requests: Sequence[Request]) -> list[Request]:
    """Returns evenly spaced requests, and one for each way in which the tower sees the image."""
    spaced = requests[:: -(-len(requests) // MOST_REQUESTS)]
    views = {_steps_to_the_decoder(each.method) for each in spaced}
    others = {_steps_to_the_decoder(each.method): each for each in requests}
    return [*spaced, *(each for view, each in others.items() if view not in views)]


def _steps_to_the_decoder(method: Method) -> tuple[object, ...]:
    return *method.image_steps(), *method.tower_steps()
