"""How much bfloat16's rounding changes captions and geometry: `python -m benchmarks.rounding`.

Each photo is captioned alone, and again in one batch with all the others and with some cuts, as a study would ask it.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from PIL.Image import Image

from benchmarks.models import ONE_TILE, SMOLVLM, photos_in, pictures
from benchmarks.workloads import CAPTION
from visual_depth import Cut, Method, load_model
from visual_depth.backends.engine.vlm import VLM
from visual_depth.config.sections import Scoring
from visual_depth.requests import Greedy, Request, Turn
from visual_depth.scoring.geometry import measure
from visual_depth.scoring.text import text_scores

NEW_TOKENS = 32


def captions(vlm: VLM, photos: Sequence[Image], together: bool) -> list[str]:
    turns = [Turn((photo,), CAPTION) for photo in photos]
    if not together:
        return [vlm.replies([Request(turn, Method(), Greedy(NEW_TOKENS))])[0].text for turn in turns]
    settings = (Method(), Cut(vlm.layers // 2), Cut(vlm.layers - 2))
    replies = vlm.replies([Request(turn, each, Greedy(NEW_TOKENS)) for each in settings for turn in turns])
    return [reply.text for reply in replies[: len(turns)]]


def agreement(texts: Sequence[str], references: Sequence[str]) -> str:
    pairs = [(text, (reference,)) for text, reference in zip(texts, references, strict=True)]
    scores, equal = text_scores(pairs, Scoring().embedder), sum(text in others for text, others in pairs)
    return f"{fmean(scores[pair]['semantic_similarity'] for pair in pairs):.3f} | {equal} of {len(pairs)}"


def geometry(vlm: VLM, photos: Sequence[Image]) -> dict[tuple[str, str, int], float]:
    """Returns the mean of each metric by modality and state, as `tables/geometry.parquet` has it."""
    values = defaultdict(list)
    for photo in photos:
        states = vlm.states([photo], CAPTION)
        for modality, own in {**vars(states), "text_without_sink": states.text[:, 1:]}.items():
            for found in measure(own.double().numpy()):
                if found.value is not None:
                    values[found.metric, modality, found.layer].append(found.value)
    return {key: fmean(own) for key, own in values.items()}


def with_kept_features(source: str, dtype: str) -> VLM:
    """Loads a model whose tower runs once for each photo. It sees one tile at a time, whatever the batch."""
    vlm, kept = load_model(source, dtype=dtype, device="cpu", processor=ONE_TILE), {}
    vlm.keep_features_in(lambda key, compute: kept[key] if key in kept else kept.setdefault(key, compute()))
    return vlm


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rounding", description=__doc__)
    parser.add_argument("--source", default=SMOLVLM)
    parser.add_argument("--images", type=Path, help="a folder of photos; by default, the demo's")
    parser.add_argument("--photos", type=int, default=23)
    options = parser.parse_args()
    photos = photos_in(options.images, options.photos) if options.images else pictures("smolvlm", options.photos)
    narrow, wide = (with_kept_features(options.source, dtype) for dtype in ("bfloat16", "float32"))
    batched = captions(narrow, photos, together=True)
    print("| bfloat16 in a batch, beside | semantic similarity | equal captions |\n|---|---|---|")
    print(f"| bfloat16 alone | {agreement(batched, captions(narrow, photos, together=False))} |", flush=True)
    print(f"| float32 | {agreement(batched, captions(wide, photos, together=True))} |", flush=True)

    own, exact, errors = geometry(narrow, photos), geometry(wide, photos), defaultdict(list)
    for key in own.keys() & exact.keys():
        errors[key[0]].append((abs(own[key] / exact[key] - 1), *key[1:]))
    print("\n| metric | mean difference from float32 | the largest | where |\n|---|---|---|---|")
    for metric, found in sorted(errors.items()):
        largest, modality, state = max(found)
        print(f"| `{metric}` | {fmean(each[0] for each in found):.2%} | {largest:.2%} | {modality}, state {state} |")


if __name__ == "__main__":
    main()
