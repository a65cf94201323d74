"""Times each work beside its baseline, checks that their replies are equal, and prints the figures."""

import argparse
import random
import sys
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch
import transformers

from benchmarks import interfaces, releases, serving, stage
from benchmarks.distillation import step_times
from benchmarks.instruments import matmul_rate, peak_memory, phase_times
from benchmarks.models import MODELS, ONE_TILE, SIZES, SMOLVLM, charts, photos_in, pictures, smolvlm_with
from benchmarks.workloads import TILED, WORKLOADS, Work
from oracle import Oracle
from visual_depth.backends.engine.instruments import count_flops, timed
from visual_depth.config.sections import Scoring
from visual_depth.families.checkpoint import fetch

# These are timed on a CPU, with SmolVLM.
ON_THE_CPU = ("chart", "interfaces", "demo", "study")
WORK = ("stage", "distil", "serve", "apply", *WORKLOADS, *ON_THE_CPU)
LAST_RELEASE = "eff6eea"
COLUMNS = (
    "work | variants | engine s | vision, prefill, decode s | of matmul rate | peak GB | one `generate` s "
    "| faster than `generate` each | faster than with vision kept | equal"
)


def compare(work: Work, oracle: Oracle, options: argparse.Namespace, seed: int) -> dict[str, float]:
    """Returns one photo's times in milliseconds. In the baselines, a sample of the variants stands for all."""
    with peak_memory(options.device) as peak, phase_times() as phases:
        runs = [timed(work.engine) for _ in range(options.repeats)]
    results, count = runs[0][0], len(work.stock)
    chosen = random.Random(seed).sample(range(count), min(count, options.sample or count))
    whole = chosen if not options.sample else chosen[:1]
    calls = {index: timed(work.stock[index]) for index in whole[1:]}
    with oracle.keeping_vision():  # The first call here still runs the tower.
        calls[chosen[0]] = timed(work.stock[chosen[0]])
        kept = {index: timed(work.stock[index]) for index in chosen}
    compared = [tokens == results[index] for index, (tokens, _) in kept.items() if tokens is not None]
    # What the tower adds to a call is the same for every variant.
    vision = fmean(calls[index][1] - kept[index][1] for index in whole)
    each_kept = fmean(milliseconds for _, milliseconds in kept.values())
    return {
        "engine": fmean(milliseconds for _, milliseconds in runs),
        **{phase: phases[phase] / options.repeats for phase in ("vision", "prefill", "decode")},
        "stock": count * (each_kept + vision),
        "kept": count * each_kept + vision,
        "peak": peak[0],
        "equal": sum(compared),
        "compared": len(compared),
    }


def table_row(name: str, count: int, photos: list[dict[str, float]], share: float) -> str:
    total = {key: sum(photo[key] for photo in photos) for key in photos[0]}
    seconds = {key: value / len(photos) / 1000 for key, value in total.items()}

    def speed_up(baseline: str) -> str:
        ratios = [photo[baseline] / photo["engine"] for photo in photos]
        return f"{total[baseline] / total['engine']:.1f} ({min(ratios):.1f} to {max(ratios):.1f})"

    return (
        f"| {name} | {count} | {seconds['engine']:.2f} "
        f"| {seconds['vision']:.2f}, {seconds['prefill']:.2f}, {seconds['decode']:.2f} | {share:.0%} "
        f"| {max(photo['peak'] for photo in photos) / 1e9:.1f} | {seconds['stock'] / count:.2f} "
        f"| {speed_up('stock')} | {speed_up('kept')} | {total['equal']}/{total['compared']} |"
    )


def stage_beside_stock(oracle: Oracle, options: argparse.Namespace) -> int:
    """Prints the headline, and gives the number of replies that differ."""
    photos = pictures(options.model, options.samples)
    oracle.generate(oracle.inputs(photos[:1], ""), max_new_tokens=2)  # The baseline warms up.
    if options.model == "smolvlm":
        fetch(Scoring().embedder, None)
        entry = {"source": SMOLVLM, "dtype": options.dtype, "processor": ONE_TILE, "device": options.device}
        found = stage.compare(entry, oracle, photos)
    else:
        with TemporaryDirectory() as folder:
            for part in (oracle.model, oracle.processor):
                part.save_pretrained(folder)
            entry = {"source": folder, "dtype": "bfloat16", "device": options.device}
            found = stage.compare(entry, oracle, photos, task="short")
    rules = ", ".join(f"{rule} {seconds:.1f}" for rule, seconds in found.rule_seconds.items())
    print(
        f"`snakemake fig_truncation` on {len(photos)} photos: {found.command_ms / 1000:.1f} s ({rules}); "
        f"batched `generate`: {found.stock_ms / 1000:.1f} s; "
        f"{found.stock_ms / found.command_ms:.2f} times faster; {found.equal}/{found.replies} replies equal\n",
        flush=True,
    )
    return found.replies - found.equal


def on_the_cpu(options: argparse.Namespace) -> None:
    """Prints the tables of the works that load their own models."""
    own = photos_in(options.images, 1 + options.rounds) if options.images else charts(1 + options.rounds)
    if "chart" in options.work:
        print("", *interfaces.chart_table(SMOLVLM, options.dtype, own), sep="\n", flush=True)
    if "interfaces" in options.work:
        print(f"\n{interfaces.INTERFACE_HEADER}")
        for size, case in product(options.sizes, interfaces.CASES):
            if not options.cases or "x".join(map(str, case)) in options.cases:
                with_compare = case.tiles <= options.compare_tiles
                print(interfaces.interface_rows(SIZES[size], options.dtype, case, own[1:], with_compare), flush=True)
    configs = {"demo": releases.demo(), "study": releases.part_of_the_study(*options.part, options.data)}
    for name in (name for name in configs if name in options.work):
        print("", name, *releases.table(configs[name], options.against), sep="\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", choices=MODELS, default="smolvlm")
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--samples", type=int, default=23, help="of `stage`")
    parser.add_argument("--photos", type=int, default=3, help="of the work on one photo")
    parser.add_argument("--repeats", type=int, default=1, help="of the engine, on each photo")
    parser.add_argument("--sample", type=int, default=6, help="variants per photo that the baselines run; 0 for all")
    parser.add_argument("--batch", type=int, default=4, help="of `distil` and `serve`")
    parser.add_argument("--rounds", type=int, default=3, help="of `serve`, `apply`, `chart` and `interfaces`")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16"), default="auto", help="of both sides")
    parser.add_argument("--images", type=Path, help="a folder for `chart` and `interfaces`; by default, drawn charts")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES, help="of `interfaces`")
    parser.add_argument("--cases", nargs="+", metavar="TILESxTOKENS", help="of `interfaces`; by default, all six")
    parser.add_argument("--compare-tiles", type=int, default=17, help="the most tiles on which `compare` is timed")
    parser.add_argument("--against", default=LAST_RELEASE, help="the commit beside which `demo` and `study` run")
    parser.add_argument("--part", nargs=2, default=("smolvlm-256m", "flickr8k"), help="the model and data of `study`")
    parser.add_argument("--data", help="a local copy of the dataset of `study`")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    photos = pictures(options.model, options.photos)
    batch = [photos[index % len(photos)].resize(photos[0].size) for index in range(options.batch)]
    vlm, oracle = MODELS[options.model](options.device, False, options.dtype)
    dtype, rate = vlm.model.dtype, matmul_rate(options.device, vlm.model.dtype)
    device = torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{options.model}, {dtype}, {device}, {rate / 1e9:,.0f} GFLOP/s; {vars(options)}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    unequal = 0.0
    if "stage" in options.work:
        unequal += stage_beside_stock(oracle, options)
    if "distil" in options.work:
        ours, plain = (time / 1000 for time in step_times(vlm, oracle, batch))
        print(f"A distillation step on {len(batch)} photos: {ours:.2f} s; plain peft: {plain:.2f} s\n")

    if WORKLOADS.keys() & options.work:
        print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    for name in (name for name in WORKLOADS if name in options.work):
        if name in TILED and options.model == "smolvlm":
            del vlm, oracle
            vlm, oracle = MODELS[options.model](options.device, True, options.dtype)
        works = [WORKLOADS[name](vlm, oracle, photo) for photo in photos]
        flops = count_flops(works[0].engine)  # Also the engine's warm-up.
        works[0].stock[0]()
        figures = [compare(work, oracle, options, seed) for seed, work in enumerate(works)]
        print(table_row(name, len(works[0].stock), figures, flops / figures[0]["engine"] * 1000 / rate), flush=True)
        unequal += sum(photo["compared"] - photo["equal"] for photo in figures)
    if options.model == "smolvlm" and {"serve", "apply"} & {*options.work}:
        del vlm, oracle
        vlm, oracle = smolvlm_with({}, options.device, options.dtype)  # At its own resolution, as users serve it.
    if "serve" in options.work:
        print("", *serving.table(vlm, oracle, batch, options.rounds), sep="\n", flush=True)
    if "apply" in options.work:
        print("", *serving.applied_table(oracle, *charts(1), options.rounds), sep="\n", flush=True)
    if (options.model, options.device) == ("smolvlm", "cpu"):
        del vlm, oracle
        on_the_cpu(options)
    # In bfloat16 another batch shape is enough to change a token.
    return int(dtype == torch.float32 and unequal > 0)


sys.exit(main())
