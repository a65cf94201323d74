from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText

from tiny_models import BUILDERS, WINDOW
from visual_depth import InputError, decoder_flops
from visual_depth.families.flops import DecoderShape


def llama(layers, width, intermediate, heads):
    return SimpleNamespace(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=intermediate,
        num_attention_heads=heads,
        vocab_size=32064,
    )


SEVEN, THIRTEEN = llama(32, 4096, 11008, 32), llama(40, 5120, 13824, 40)


@pytest.mark.parametrize(
    ("config", "image_tokens", "cut", "full", "after"),
    [(SEVEN, 576, 16, 8.5, 4.7), (THIRTEEN, 576, 20, 16.6, 9.1), (SEVEN, 2880, 16, 42.7, 21.8)],
)
def test_prefill_rounds_to_the_values_published_with_shortv(config, image_tokens, cut, full, after):
    flops = [decoder_flops(config, image_tokens, 64, 1, each) for each in (None, cut)]
    assert [(round(each.prefill / 1e12, 1), each.decode) for each in flops] == [(full, 0), (after, 0)]


@pytest.mark.parametrize("depth", [0, 2])
def test_pruning_is_matched_to_a_cuts_cost(depth):
    shape = DecoderShape.of(SEVEN)
    kept = round(576 * shape.share_at_equal_cost(576, 64, 16, depth))
    assert shape.flops(640, 64 + kept, depth, 1).prefill == pytest.approx(
        shape.flops(640, 64, 16, 1).prefill, rel=0.003
    )


def test_a_cut_beyond_the_depth_is_refused():
    with pytest.raises(InputError, match=r"0\.\.32"):
        decoder_flops(SEVEN, 576, 64, 1, 33)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe", "gemma3", "llava_onevision"])
def test_experts_and_windows_cost_what_torch_counts_in_the_stock_model(family):
    config = BUILDERS[family]()[1]
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager", experts_implementation="eager")
    prompt = torch.ones(1, 3 * WINDOW, dtype=torch.long)

    def counted(new_tokens):
        with FlopCounterMode(display=False) as counter:
            model.generate(prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens)
        return counter.get_total_flops()

    flops = decoder_flops(config.text_config, 0, prompt.numel(), 5)
    assert (flops.prefill, flops.decode) == pytest.approx((counted(1), counted(5) - counted(1)), rel=0.002)
