"""SmolVLM and Idefics3."""

from visual_depth.families.family import Family


class SmolVLM(Family):
    model_types = ("idefics3", "smolvlm")
    decoder_attribute = "text_model"
    vision_inputs = ("pixel_values", "pixel_attention_mask")
