"""The savings that a study reports, beside a plain stopwatch on its exports: `python -m benchmarks.savings TABLE`.

TABLE is any table of questions. Each export's own run.py answers every sample, in turns with base in the same runtime.
"""

import json
import runpy
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from visual_depth import Method, load_model
from visual_depth.data.images import open_image
from visual_depth.data.stored_samples import StoredSamples

SOURCE, PROCESSOR = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
NEW_TOKENS, HALF = 16, {"use": "Resolution", "scale": 0.5}
METHODS = [
    HALF,
    {"use": "ToMe", "share": 0.5},
    {"use": "Precision", "tower": "int8"},
    {"use": "Cascade", "first": HALF, "threshold": 0.6},
]
Reply = Callable[[Sequence[Any], str], str]


def command(*arguments: str) -> None:
    subprocess.run([Path(sys.executable).with_name("visual-depth"), *arguments], check=True, stdout=sys.stderr)


def stock_base() -> Reply:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(SOURCE, dtype=load_model(SOURCE).model.dtype)
    processor = AutoProcessor.from_pretrained(SOURCE, **PROCESSOR)

    def reply(images: Sequence[Any], prompt: str) -> str:
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=text, images=[images], return_tensors="pt").to(model.dtype)
        return str(processor.decode(model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0]))

    return reply


def our_base() -> Reply:
    model = load_model(SOURCE, processor=PROCESSOR)
    return lambda images, prompt: model.sweep(images, prompt, [Method()], NEW_TOKENS)[0].text


def main(table: Path) -> None:
    dataset = {"name": "data", "format": "table", "source": str(table), "max_new_tokens": NEW_TOKENS}
    config = {"models": [{"name": "model", "source": SOURCE, "processor": PROCESSOR}], "methods": METHODS}
    Path("my.yaml").write_text(json.dumps(config | {"datasets": [dataset | {"stages": ["methods"]}]}))
    command("run", "--config", "my.yaml", "results/tables/method_costs.parquet")
    costs, replies, bases = pl.read_parquet("results/tables/method_costs.parquet")[1:], {}, {}
    for number, label in enumerate(costs["setting"]):
        command("export", "results", f"export-{number}", "--setting", label)
        script = runpy.run_path(f"export-{number}/run.py")
        replies[label], bases[label] = script["reply"], "load_cut" if "load_cut" in script else "transformers"
    replies |= {"transformers": stock_base(), "load_cut": our_base()}

    samples, seconds = StoredSamples(Path("results/samples/data/evaluation.parquet")), defaultdict(list)
    for sample in [samples[0], *samples]:  # The first turn warms each up.
        for name, reply in replies.items():
            started = time.perf_counter()
            reply(list(map(open_image, sample.images)), script["worded"](sample.question))
            seconds[name].append(time.perf_counter() - started)
    print("| setting | its export uses | reported | stopwatch |\n|---|---|---|---|")
    for row in costs.to_dicts():
        label = row["setting"]
        reported = "{latency_saved:.0%} ({latency_saved_low:.0%} to {latency_saved_high:.0%})".format(**row)
        saved = 1 - sum(seconds[label][1:]) / sum(seconds[bases[label]][1:])
        print(f"| `{label}` | {bases[label]} | {reported} | {saved:.0%} |")


if __name__ == "__main__":
    given = Path(sys.argv[1]).absolute()
    with TemporaryDirectory() as folder, chdir(folder):
        main(given)
