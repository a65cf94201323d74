"""A backend whose replies and times are known, and samples for it."""

from collections import Counter
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import count

import numpy as np
from PIL import Image

from visual_depth import Resolution, Sample
from visual_depth.backends.backend import Disturbed, Timing
from visual_depth.backends.cascade import timed_passes
from visual_depth.families.flops import Trace
from visual_depth.requests import Reply


def pixel(index):
    file = BytesIO()
    Image.new("RGB", (1, 1), (index % 256, index // 256, 0)).save(file, "PNG")
    return file.getvalue()


def samples(size, truth=True, per_image=1):
    return [Sample(str(n), pixel(n // per_image), f"Say {n}", truth=[str(n)] * truth) for n in range(size)]


def number_in(request):
    return int(request.turn.text.split()[1])


@dataclass
class Scripted:
    """At scale s it saves 1 - s of the tower, and under `sharp` it is wrong. It notes all that it is asked."""

    sharp: float = 0.5
    blind: bool = False
    is_busy: bool = False
    tower_ms: float = 10_000
    token_ms: float = 0
    jitter: float = 0
    drift: float = 0
    seed: int = 0
    layers, in_flight = 2, 4

    def __post_init__(self):
        self.asked, self.timed, self.calls, self.orders = Counter(), Counter(), count(), []
        self.identity = {"source": "s", "revision": None, "processor": {}, "dtype": "float32", "device": "cpu"}
        self.rng, self.pace, self.clock = np.random.default_rng(self.seed), 1, 0

    def says(self, request, right):
        sees = request.turn.images and getattr(request.method, "scale", 1) >= self.sharp
        return right if sees or self.blind else "?"

    def work(self, request):
        return getattr(request.method, "scale", 1) if request.turn.images else 0.1

    def tokens(self, request):
        return 1

    def true_ms(self, request):
        return self.tower_ms * self.work(request) + self.token_ms * self.tokens(request)

    def reply(self, request):
        trace = Trace([10, 10], [10, 10], [8, 8], round(1000 * self.work(request)))
        return Reply([[1] * self.tokens(request)], [self.says(request, str(number_in(request)))], 8, 2, trace)

    def answer(self, requests):
        for request in requests:
            name = "noise_floor" if request.replica else request.method.label if request.turn.images else "no_image"
            self.asked[name] += 1
            self.clock += self.true_ms(request) / 1000
        yield {request: self.reply(request) for request in requests}

    def prepare(self, methods):
        pass

    def costs(self, trace, new_tokens):
        gflops = sum(each.vision_flops for each in (trace, trace.earlier) if each) / 1e9
        parts = dict.fromkeys(("prefill_gflops", "decode_gflops", "scoring_gflops"), 0)
        return parts | {"vision_gflops": gflops, "gflops": gflops}

    def is_portable(self, method):
        return isinstance(method, Resolution)

    def time(self, request, methods):
        if self.is_busy:
            raise Disturbed
        self.timed.update(method.label for method in methods)
        self.orders.append(methods)
        self.pace *= self.rng.lognormal(0, self.drift)
        return {method: timed_passes(self._timing, replace(request, method=method), self.layers) for method in methods}

    def _timing(self, request):
        noise = self.pace * self.rng.lognormal(0, self.jitter)
        self.clock += (ms := noise * self.true_ms(request)) / 1000
        tower = noise * self.tower_ms * self.work(request)
        return Timing(self.reply(request), ms, tower, max(0, ms - tower))
