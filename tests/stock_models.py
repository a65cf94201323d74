"""A checkpoint as transformers and bitsandbytes load it, with none of our code."""

from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

OUTSIDE_THE_DECODER = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]


def stock(folder, quantised=False, **changes):
    options = {}
    if quantised:
        nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        options["quantization_config"] = BitsAndBytesConfig(
            **nf4, **{"llm_int8_skip_modules": OUTSIDE_THE_DECODER, **changes}
        )
    model = AutoModelForImageTextToText.from_pretrained(folder, device_map="cpu", **options)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # That kernel rounds to bfloat16.
    return model
