"""InternVL's transformers-native checkpoints, whose names end in -hf."""

from visual_depth.families.family import Family


class InternVL(Family):
    model_types = ("internvl",)
