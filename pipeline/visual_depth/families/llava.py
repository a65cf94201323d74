"""LLaVA-1.5, and LLaVA-NeXT with its tiles."""

from visual_depth.families.family import Family


class Llava(Family):
    model_types = ("llava",)


class LlavaNext(Family):
    model_types = ("llava_next",)
    vision_inputs = ("pixel_values", "image_sizes")
