"""Settings that are exported or applied, beside the stock model on the same requests."""

from collections.abc import Iterator
from functools import partial
from statistics import median
from unittest.mock import patch

from PIL.Image import Image

from benchmarks.workloads import CAPTION
from oracle import Oracle
from visual_depth import FastV, Method, PixelPrune, Resolution, ToMe, apply
from visual_depth.backends.engine.instruments import count_flops, timed
from visual_depth.backends.engine.vlm import VLM
from visual_depth.export.exported import CutModel
from visual_depth.families.registry import family_of

TOKENS = 24  # Every reply is made to run this long, so that a setting cannot win by saying less.
SETTINGS = (FastV(0.5), Resolution(0.5), Resolution(0.25))
STOCK = "stock `generate`"


def table(vlm: VLM, oracle: Oracle, images: list[Image], repeats: int) -> Iterator[str]:
    """Yields the table of an export's times beside stock's. The processor's time counts on both sides."""

    def stock(batch: list[Image]) -> None:
        inputs = oracle.batch([oracle.inputs([image], CAPTION) for image in batch])
        oracle.model.generate(**inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)

    def exported(method: Method, batch: list[Image]) -> None:
        CutModel(vlm, method).generate_batch([([image], CAPTION) for image in batch], TOKENS)

    family = family_of(vlm.model.config.to_dict(), "the model")
    ways = {STOCK: stock, "exported, unchanged": partial(exported, Method())}
    ways |= {f"exported, `{each.label}`": partial(exported, each) for each in SETTINGS if not each.unsuited(family)}
    yield "| requests at once | way | s a reply | times faster than stock |\n|---|---|---|---|"
    with patch.object(vlm, "end_tokens", []):
        for batch in (images[:1], images):
            # The ways take turns, so that a slow spell hits them all. The median passes over a slow first round.
            rounds = [{name: timed(partial(way, batch))[1] for name, way in ways.items()} for _ in range(repeats)]
            for name in ways:
                seconds = median(times[name] for times in rounds) / 1000 / len(batch)
                ratios = [times[STOCK] / times[name] for times in rounds]
                spread = f" ({min(ratios):.1f} to {max(ratios):.1f})" * (repeats > 1 and name != STOCK)
                yield f"| {len(batch)} | {name} | {seconds:.2f} | {median(ratios):.1f}{spread} |"


IN_THE_TOWER = (PixelPrune(), PixelPrune(merge=True), ToMe(0.25))
ANSWER_TOKENS = 4


def applied_table(oracle: Oracle, chart: Image, repeats: int) -> Iterator[str]:
    """Times stock `generate` with and without `apply`, with the processor. Counting the FLOPs warms each up."""

    def answer(setting: Method) -> None:
        undo = apply(oracle.model, oracle.processor, setting)
        inputs = oracle.inputs([chart], "Which bar is the highest?")
        oracle.model.generate(**inputs, do_sample=False, min_new_tokens=ANSWER_TOKENS, max_new_tokens=ANSWER_TOKENS)
        undo()

    stock, *_ = settings = [Method(), *IN_THE_TOWER]
    flops = {each: count_flops(partial(answer, each)) for each in settings}
    rounds = [{each: timed(partial(answer, each))[1] for each in settings} for _ in range(repeats)]
    yield "| applied | s a reply | FLOPs saved | time saved | of the FLOPs saved |\n|---|---|---|---|---|"
    yield f"| nothing | {median(times[stock] for times in rounds) / 1000:.2f} | | | |"
    for each in IN_THE_TOWER:
        fewer, faster = 1 - flops[each] / flops[stock], median(1 - times[each] / times[stock] for times in rounds)
        seconds = median(times[each] for times in rounds) / 1000
        yield f"| `{each.label}` | {seconds:.2f} | {fewer:.0%} | {faster:.0%} | {faster / fewer:.2f} |"
