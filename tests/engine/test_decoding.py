import re
from collections import Counter

import pytest
import torch
from transformers import TopPLogitsWarper

from some_families import on_families, on_one_family
from tiny_models import LAYERS
from visual_depth import Cut
from visual_depth.backends.engine.generate import replies_to
from visual_depth.backends.engine.token_selection import nucleus, sample
from visual_depth.requests import Beams, Chain, Greedy, Letter, Request, Sampling, Turn

TEXT = "What is this?"
CUTS = [Cut(layer) for layer in range(LAYERS + 1)]


def replies(vlm, images, variants, strategies):
    requests = [Request(Turn(tuple(images), TEXT), variant, each) for variant in variants for each in strategies]
    found = iter(replies_to(vlm, requests))
    return [[next(found).token_ids for _ in strategies] for _ in variants]


@pytest.mark.parametrize(("beams", "length"), [(4, 12), (2, 30)])
@on_families("smolvlm", "qwen3_vl", "gemma3")
def test_beams_equal_stock_beam_search_at_every_cut(vlm, oracle, images, beams, length):
    inputs = oracle.inputs(images, TEXT)
    expected = [
        [oracle.generate(inputs, cut, length), oracle.generate(inputs, cut, length, num_beams=beams)] for cut in CUTS
    ]
    assert replies(vlm, images, CUTS, [Greedy(length), Beams(length, beams)]) == expected
    assert any(greedy != beam for greedy, beam in expected)


@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.9, 0.999])
def test_the_nucleus_is_transformers_own(top_p):
    scores, stock = 3 * torch.randn(20, 500, generator=torch.Generator().manual_seed(0)), TopPLogitsWarper(top_p)
    scores[:5, 100:] = -torch.inf
    assert torch.equal(nucleus(scores, top_p), stock(None, scores))
    tied = scores.round()  # Torch's sort is not stable, so only the number of equals that stay is defined.
    assert torch.equal(nucleus(tied, top_p).sort().values, stock(None, tied).sort().values)


@on_one_family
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
    draws = [(index + 0.5) / 3000 for index in range(3000)]
    counts = Counter(sample(logits.expand(3000, -1), Sampling(1, **options), draws).tolist())
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.002)
    assert all(counts[token] == 0 for token in range(4) if expected[token] == 0)


@on_families("smolvlm", "qwen3_vl", "gemma3")
def test_staged_chains_equal_prefilling_again_at_each_stage(vlm, oracle, images):
    tokenizer = vlm.processor.tokenizer
    tag = re.compile("[A-Z]")  # Something that a random model does write now and then.
    sections = tuple((f"<{name}>", f"</{name}>", 5) for name in "xyz")
    staged = Chain(sections, tag.pattern, staged=True)
    chains = replies_to(vlm, [Request(Turn(tuple(images), TEXT), cut, staged) for cut in CUTS])

    inputs = oracle.inputs(images, TEXT)
    for cut, chain in zip(CUTS, chains, strict=True):
        so_far, expected = [], []
        for opening, closing, budget in sections:
            so_far += tokenizer.encode(opening)
            written = oracle.generate(oracle.extended(inputs, so_far), cut, budget)
            tagged = [end for end in range(len(written) + 1) if tag.search(tokenizer.decode(written[:end]))]
            expected.append(written[: tagged[0]] if tagged else written)
            so_far += expected[-1] + ([] if tagged else tokenizer.encode(closing))
        assert chain.parts == expected


def test_letters_and_divergences_equal_those_of_stock_logits(vlm, oracle, images):
    own, blind = Turn(tuple(images), TEXT), Turn((), TEXT)
    base = oracle.logits(oracle.inputs(images, TEXT))[-1].log_softmax(-1)
    token_id = vlm.processor.tokenizer.convert_tokens_to_ids
    for turn, cut in ((own, Cut(1)), (blind, Cut(LAYERS))):
        (reply,) = replies_to(vlm, [Request(turn, cut, Letter("ABD"), reference=own)])
        stock = oracle.logits(oracle.inputs(list(turn.images), TEXT), cut)[-1].log_softmax(-1)
        masses = {letter: float(stock[token_id(letter)].exp()) for letter in "ABD"}
        assert reply.first_token_kl == pytest.approx(float(stock.exp() @ (stock - base)), rel=1e-3)
        assert (reply.text, reply.letter_mass) == (
            max(masses, key=masses.get),
            pytest.approx(sum(masses.values()), 1e-3),
        )
