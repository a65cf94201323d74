import re
from collections import Counter

import pytest
import torch

from tiny_models import LAYERS
from visual_depth import Cut
from visual_depth.engine.beams import Beams
from visual_depth.engine.chains import staged
from visual_depth.engine.strategies import Greedy, Sampling

TEXT = "What is this?"
CUTS = [Cut(layer) for layer in range(LAYERS + 1)]


def replies(vlm, images, variants, strategies):
    outputs = vlm.generate([vlm.encoder(images, TEXT)], variants, strategies)[0]
    return [[output.token_ids for output in by_strategy] for by_strategy in outputs]


@pytest.mark.parametrize(("beams", "length"), [(4, 12), (2, 30)])
def test_beams_equal_stock_beam_search_at_every_cut(vlm, oracle, images, beams, length):
    inputs = oracle.inputs(images, TEXT)
    expected = [
        [oracle.generate(inputs, cut, length), oracle.generate(inputs, cut, length, num_beams=beams)] for cut in CUTS
    ]
    assert replies(vlm, images, CUTS, [Greedy(length), Beams(length, beams)]) == expected
    assert any(greedy != beam for greedy, beam in expected)


def test_a_sampled_output_depends_on_its_seed_alone(vlm, images):
    samplers = [Sampling(8, seed, top_k=50) for seed in "abc"]
    together = replies(vlm, images, CUTS, [Beams(8, 2), *samplers])[2][1:]
    assert together == [replies(vlm, images, [Cut(2)], [sampler])[0][0] for sampler in samplers]
    assert len(set(map(tuple, together))) == 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.9}, [0.526, 0.316, 0.158, 0]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
    ],
)
def test_samplers_draw_from_the_stated_distribution(options, expected):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    counts = Counter(int(Sampling(1, "seed", **options).choose(logits, step)) for step in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert all(counts[token] == 0 for token in range(4) if expected[token] == 0)


def test_staged_chains_equal_prefilling_again_at_each_stage(vlm, oracle, images):
    tokenizer = vlm.processor.tokenizer
    tag = re.compile("[A-Z]")  # Something that a random model does write now and then.
    sections = [(f"<{name}>", f"</{name}>", 5) for name in "xyz"]
    chains = vlm.generate([vlm.encoder(images, TEXT)], CUTS, [staged(tokenizer, sections, tag)])[0]

    inputs = oracle.inputs(images, TEXT)
    for cut, (chain,) in zip(CUTS, chains, strict=True):
        so_far, expected = [], []
        for opening, closing, budget in sections:
            so_far += tokenizer.encode(opening)
            written = oracle.generate(oracle.extended(inputs, so_far), cut, budget)
            tagged = [end for end in range(len(written) + 1) if tag.search(tokenizer.decode(written[:end]))]
            expected.append(written[: tagged[0]] if tagged else written)
            so_far += expected[-1] + ([] if tagged else tokenizer.encode(closing))
        assert chain.parts == expected
