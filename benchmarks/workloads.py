"""Each workload on one photo, as the engine does it, and as a list of stock calls that do the same."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL.Image import Image

from oracle import Oracle
from visual_depth import Cut, Method, Substitute
from visual_depth.backends.engine.generate import replies_to
from visual_depth.backends.engine.vlm import VLM
from visual_depth.requests import Beams, Greedy, Request, Sampling, Turn
from visual_depth.scoring.geometry import measure

CAPTION = "Describe the image in one line."
QUESTION = "What is the main subject of the image? Answer briefly."
QUESTIONS = (
    QUESTION,
    *(f"What {end}? Answer briefly." for end in ("colour stands out", "is at the top", "is missing")),
)
SAMPLERS = ({"top_p": 0.9}, {"top_k": 50}, {"temperature": 0.7})


@dataclass(frozen=True)
class Work:
    engine: Callable[[], list[Any]]
    stock: list[Callable[[], Any]]  # One call for each of the engine's results; None where none can be equal.


def _stock(oracle: Oracle, image: Image, text: str, variant: Method | None, length: int, **options: Any) -> Any:
    tokens = oracle.generate(oracle.inputs([image], text), variant, length, **options)
    return None if options.get("do_sample") else tokens


def _sweep(variants: list[Method], text: str, length: int, vlm: VLM, oracle: Oracle, image: Image) -> Work:
    return Work(
        lambda: [output.token_ids for output in vlm.sweep([image], text, variants, length)],
        [partial(_stock, oracle, image, text, variant, length) for variant in variants],
    )


def all_cuts(text: str, length: int, vlm: VLM, oracle: Oracle, image: Image) -> Work:
    return _sweep([Cut(cut) for cut in range(vlm.layers + 1)], text, length, vlm, oracle, image)


def uncut(vlm: VLM, oracle: Oracle, image: Image) -> Work:
    return _sweep([Cut(vlm.layers)], CAPTION, 32, vlm, oracle, image)


def grid(vlm: VLM, oracle: Oracle, image: Image) -> Work:
    states = range(0, vlm.layers + 1, 2)
    pairs = [(source, target) for target in states for source in states if source < target]
    variants: list[Method] = [Substitute(modality, *pair) for modality in ("image", "text") for pair in pairs]
    return _sweep(variants, CAPTION, 32, vlm, oracle, image)


def decoding(vlm: VLM, oracle: Oracle, image: Image) -> Work:
    """Returns the work of three cuts under greedy, beam, and three repeats of each sampler."""
    cuts = [Cut(vlm.layers * quarter // 4) for quarter in (1, 2, 3)]
    strategies = [Greedy(32), Beams(32, 4), *(Sampling(32, seed, **each) for each in SAMPLERS for seed in "abc")]
    options = [{}, {"num_beams": 4}, *({"do_sample": True, "top_k": 0, **each} for each in SAMPLERS for _ in "abc")]

    def engine() -> list[list[int]]:
        requests = [Request(Turn((image,), CAPTION), cut, strategy) for cut in cuts for strategy in strategies]
        return [reply.token_ids for reply in replies_to(vlm, requests)]

    return Work(engine, [partial(_stock, oracle, image, CAPTION, cut, 32, **each) for cut in cuts for each in options])


def questions(vlm: VLM, oracle: Oracle, image: Image) -> Work:
    requests = [Request(Turn((image,), text), Method(), Greedy(8)) for text in QUESTIONS]
    return Work(
        lambda: [reply.token_ids for reply in replies_to(vlm, requests)],
        [partial(_stock, oracle, image, text, None, 8) for text in QUESTIONS],
    )


def geometry(vlm: VLM, oracle: Oracle, image: Image) -> Work:
    def measured(*modalities: Any) -> int:
        return sum(len(list(measure(states.double().cpu().numpy()))) for states in modalities)

    def stock() -> int:
        inputs = oracle.inputs([image], CAPTION)
        states, is_image = oracle.states(inputs), oracle.is_image(inputs)
        return measured(states[:, is_image], states[:, ~is_image])

    return Work(lambda: [measured(*vars(vlm.states([image], CAPTION)).values())], [stock])


WORKLOADS: dict[str, Callable[[VLM, Oracle, Image], Work]] = {
    "caption": partial(all_cuts, CAPTION, 32),
    "grid": grid,
    "decoding": decoding,
    "uncut": uncut,
    "geometry": geometry,
    "tiled": partial(all_cuts, QUESTION, 8),
    "questions": questions,
}
# These load SmolVLM again with five tiles, and so come last.
TILED = ("tiled", "questions")
