import pytest
import torch
from PIL import Image

from oracle import Oracle
from tiny_models import picture
from visual_depth.methods.method import View
from visual_depth.requests import Turn

TEXT = "What is this?"


def watched(vlm, images):
    return vlm.encoder(vlm.chat(Turn(tuple(images), TEXT)), View(records_attention=True))


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_it_equals_the_eager_towers_weights(family, tiny_vlm, tiny_folder):
    oracle = Oracle.load(tiny_folder(family))
    tower = oracle.model.model.vision_tower
    tower.set_attn_implementation("eager")
    weights = tower(oracle.inputs([picture(1)], TEXT)["pixel_values"], output_attentions=True).attentions
    if family == "llava":  # The class token's, in the second-last layer.
        expected = weights[-2][0, :, 0, 1:].mean(0)
    else:  # Every patch's, in the last layer, and two by two patches to a token.
        expected = weights[-1][0].mean((0, 1)).view(3, 2, 3, 2).mean((1, 3)).flatten()
    prompt = watched(tiny_vlm(family), [picture(1)])
    torch.testing.assert_close(prompt.tower_attention.weights[prompt.tokens.is_image].cpu(), expected)


@pytest.mark.parametrize("others", [[], [picture(2, 24, 50)]], ids=["alone", "second"])
def test_a_spot_changes_the_keys_of_the_tokens_whose_features_it_changes(family, tiny_vlm, others):
    plain = Image.new("RGB", (144, 96), "grey")
    spotted = plain.copy()
    left = 102 if family == "llava" else 126  # LLaVA crops to the middle square.
    spotted.paste("red", (left, 3, left + 15, 18))
    before, after = (watched(tiny_vlm(family), [*others, image]) for image in (plain, spotted))
    states = (after.tokens.states - before.tokens.states).norm(dim=1)
    keys = (after.tower_attention.keys - before.tower_attention.keys).norm(dim=1)
    assert torch.stack([states, keys])[:, after.tokens.is_image.to(keys.device)].corrcoef()[0, 1] > 0.7
