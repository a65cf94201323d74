"""How long a study's model jobs will take here, from running their own requests on the first few samples."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from visual_depth.backends.engine.encoder import FLOPS_KEY
from visual_depth.backends.engine.generate import replies_to
from visual_depth.backends.engine.instruments import timed
from visual_depth.backends.engine.loading import load_model
from visual_depth.backends.engine.vlm import VLM
from visual_depth.data.sample import Sample
from visual_depth.data.sources import read_samples
from visual_depth.methods.method import Method
from visual_depth.paper.cost import CutCosts
from visual_depth.requests import Greedy, Request
from visual_depth.study.experiment import Experiment, Shard
from visual_depth.study.methods import MethodCosts
from visual_depth.study.model import OnModel
from visual_depth.study.training import Distil
from visual_depth.workflow.work import Work, WorkLeft

# Each batch is tried only if the one before took under QUICK seconds. So a GPU is timed on a batch that fills it.
BATCHES, QUICK = (1, 4, 16), 1.5
MOST_REQUESTS = 36
# In prefills: a training example's two passes, and the usual number of rounds in a timing.
TRAINING, MEASURING = 3, 8


@dataclass(frozen=True)
class Seconds:
    """Of one job's time, the part that it shares with the other jobs on its samples, and the rest."""

    tower: float
    decoder: float


def seconds_of(planned: Sequence[tuple[OnModel, Work]], left: WorkLeft, threads: int) -> Iterator[float]:
    """For each of one model's jobs, run on `threads` with the model loaded."""
    torch.set_num_threads(threads)
    first = planned[0][0]
    entry = left.study.models[first.model].entry
    loading = {"revision": entry.revision, "memory_gb": entry.memory_gb, **first.loading.model_dump()}
    timer = _Timer(load_model(entry.source, **loading), left)
    return (timer.seconds(job, work) for job, work in planned)


class _Timer:
    def __init__(self, vlm: VLM, left: WorkLeft) -> None:
        self._vlm, self._left = vlm, left
        self._features: dict[str, tuple[Tensor, float]] = {}
        self._seen: set[str] = set()
        self._unassigned = 0.0
        self._samples: dict[str, list[Sample]] = {}
        self._rates: dict[tuple[str, str], Seconds] = {}
        self._paid: dict[object, float] = defaultdict(float)
        vlm.encoder.vision_cache = self._vision_features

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
        assert isinstance(job, CutCosts | MethodCosts)
        variants = 1 + len(job.cuts if isinstance(job, CutCosts) else job.methods)
        return MEASURING * (rate.tower + variants * rate.decoder)

    def _rate(self, job: OnModel, kind: str, ask: Callable[[Any, Sample], list[Request]]) -> Seconds:
        """Of one sample."""
        name, study = job.dataset, self._left.study
        if name not in self._samples:
            samples = read_samples(study.datasets[name].entry, study.config.seed, "evaluation")
            self._samples[name] = list(islice(samples, max(BATCHES)))
        if (name, kind) not in self._rates:
            for size in BATCHES:
                asked = [ask(job, sample) for sample in self._samples[name][:size]]
                tried = [request for requests in asked for request in _spread(requests)]
                tower, decoder = self._run(tried)
                whole = decoder * sum(map(len, asked)) / len(tried)
                self._rates[name, kind] = Seconds(tower / len(asked), whole / len(asked))
                if tower + decoder > QUICK or len(asked) == len(self._samples[name]):
                    break
        return self._rates[name, kind]

    def _run(self, requests: Sequence[Request]) -> tuple[float, float]:
        """The seconds that the tower takes for their images, whether or not it had to run, and the rest."""
        self._seen.clear()
        known = set(self._features)
        seconds = timed(lambda: replies_to(self._vlm, requests))[1] / 1000
        tower, ran = (sum(self._features[key][1] for key in keys) for keys in (self._seen, self._seen - known))
        return tower, seconds - ran

    def _requests(self, job: Experiment, sample: Sample) -> list[Request]:
        """Adapters may not be trained yet, so a replica stands in: it is computed apart, too."""
        requests = self._left.requests_for(job, [sample])
        return [replace(each, adapter=None, replica=2) if each.adapter else each for each in requests]

    def _prefills(self, job: OnModel, sample: Sample) -> list[Request]:
        return [Request(job.asking.plain_turn(sample), Method(), Greedy(1))]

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
    """Evenly spaced ones, and one for each way in which the tower sees the image."""
    spaced = requests[:: -(-len(requests) // MOST_REQUESTS)]
    views = {tuple(each.method.image_steps()) for each in spaced}
    others = {tuple(each.method.image_steps()): each for each in requests}
    return [*spaced, *(each for view, each in others.items() if view not in views)]
