"""The throughput that `verify --in-flight` reports, beside a plain loop of the official client.

`python -m benchmarks.throughput EXPORT FOLDER` takes the export of a served model and a folder of images. The server
should be idle, and have as many slots as there are requests in flight. It must not have seen the images, since its
prompt cache would flatter the plain loop.
"""

import argparse
import json
import subprocess
import sys
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from visual_depth.data.prompts import Wording, forms_of
from visual_depth.data.sample import Sample
from visual_depth.store.identity import read_record


def of_a_plain_loop(record: dict, images: list[Path], in_flight: int) -> float:
    """Returns base's replies a second. Each image is sent once, so that no cache knows it."""
    client, asking = openai.OpenAI(base_url=record["endpoint"], api_key="none"), record["asking"]
    prompt = Wording.of(asking).text(sample := Sample("", ()), forms_of(sample, asking["task"])[0])

    def ask(image: Path) -> object:
        url = f"data:image/png;base64,{b64encode(image.read_bytes()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(
            model=record["source"], messages=messages, temperature=0, max_tokens=asking["max_new_tokens"]
        )

    with ThreadPoolExecutor(in_flight) as pool:
        started = time.perf_counter()
        return len(list(pool.map(ask, images))) / (time.perf_counter() - started)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--in-flight", type=int, default=4)
    given = parser.parse_args()
    plain = of_a_plain_loop(read_record(given.export), sorted(given.images.glob("*.png")), given.in_flight)
    command = [Path(sys.executable).with_name("visual-depth"), "verify", given.export, "--data", given.images, "--json"]
    said = subprocess.run([*command, "--limit=5", f"--in-flight={given.in_flight}"], stdout=subprocess.PIPE).stdout
    ours = json.loads(said)["under_load"]["base"]["replies_per_second"]
    print(f"replies a second: {plain:.3g} in a plain loop, and {ours:.3g} by `verify` ({ours / plain - 1:+.1%})")
