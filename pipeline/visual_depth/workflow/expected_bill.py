"""The requests, tokens, money and time that a study of a served model will take, in words."""

from collections.abc import Iterator, Sequence
from itertools import islice

from visual_depth.backends.backend import UNCOUNTED_IMAGES
from visual_depth.core.ask import CONTROLS
from visual_depth.core.latency import FEWEST_ROUNDS, PATIENCE, replies_in_a_round
from visual_depth.data.sources import read_samples
from visual_depth.methods.method import Method
from visual_depth.study import layout
from visual_depth.study.experiment import Experiment
from visual_depth.study.model import OnModel
from visual_depth.study.schedules import OnSettings
from visual_depth.study.study import Pair
from visual_depth.workflow.progress import duration
from visual_depth.workflow.work import Work, WorkLeft

LOOKED_THROUGH = 20


def expected_bill(planned: Sequence[tuple[OnModel, Work]], left: WorkLeft, may_ask: bool) -> Iterator[str]:
    """Yields the bill, taking each request to cost what base's does on the largest of its dataset's first samples."""
    first, counts = planned[0][0], [_requests(job, work, left) for job, work in planned]
    entry, (likely, most) = left.study.models[first.model].entry, map(sum, zip(*counts, strict=True))
    yield f"\nModel '{first.model}' will get about {likely:,} requests, with its timing, and {most:,} at most."
    totals: dict[str, float] = {"requests": likely}
    if may_ask:
        servers = left.jobs.making(layout.path(layout.MODEL, model=first.model)).served_today()["servers"]
        prompt_format = {job.dataset: job for job, _ in reversed(planned) if isinstance(job, Experiment)}
        each = {name: _of_one_request(job, left, servers) for name, job in prompt_format.items()}
        for (job, _), (count, _) in zip(planned, counts, strict=True):
            for key, amount in each.get(job.dataset, {}).items():
                totals[key] = totals.get(key, 0) + count * amount
    if "tokens" in totals:
        money = f", {totals['money']:,.2f} in the currency of its `prices`" if "money" in totals else ""
        yield (
            f"If each costs what base's does, that is {totals['tokens']:,.0f} tokens{money}, and "
            f"{duration(totals['seconds'])} one after another. To find that out, base was asked once for each dataset."
        )
    for key, rest in first.server().spending.left(entry.prices).items():
        short = ", so the run may stop early" * (totals.get(key, 0) > rest)
        yield f"Its budget has {rest:,.{2 * (key == 'money')}f} left in {key}{short}."


def _requests(job: OnModel, work: Work, left: WorkLeft) -> tuple[int, int]:
    """Returns the likely number of a job's requests, and the most."""
    settings = len(left.study.methods(Pair(job.model, job.dataset)).settings)
    burst = replies_in_a_round(getattr(job, "load_in_flight", 0))
    most_rounds = burst * (max(FEWEST_ROUNDS, PATIENCE * left.study.config.cost.timed_samples) + FEWEST_ROUNDS)
    if isinstance(job, OnSettings):
        size = left.size_of_schedule(job)
        likely, timed = work.new + 2 * size.timed_rounds, 2 * most_rounds * settings * bool(size.timed_rounds)
        return likely, max(likely, (1 + settings + len(CONTROLS)) * len(range(*job.samples)) - work.stored + timed)
    if isinstance(job, Experiment):
        return work.new, work.new
    return burst * FEWEST_ROUNDS * (1 + settings), most_rounds * 2 * settings


def _of_one_request(job: Experiment, left: WorkLeft, servers: dict[str, object]) -> dict[str, float]:
    samples = read_samples(left.study.datasets[job.dataset].entry, left.study.config.seed, "evaluation")
    sample = max(islice(samples, LOOKED_THROUGH), key=lambda each: sum(map(len, each.images)))
    server = job.server(servers)
    (timing,) = server.time(job.prompt_format.request(sample, Method()), [Method()]).values()
    reply, milliseconds = timing.reply, timing.ms
    assert reply.trace
    costs = {key: amount for key, amount in server.costs(reply.trace, 1).items() if key != UNCOUNTED_IMAGES}
    return {"tokens": costs.pop("prompt_tokens") + costs.pop("output_tokens"), "seconds": milliseconds / 1000, **costs}
