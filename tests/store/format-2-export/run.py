"""Runs the setting that README.md describes: python run.py IMAGE... [--question TEXT] [--option TEXT]..."""

from __future__ import annotations

import argparse
from pathlib import Path

from PIL import Image, ImageOps
from transformers import AutoProcessor

processor = AutoProcessor.from_pretrained(Path(__file__).parent)


def prepared(images, prompt):
    content = [{"type": "image"}] * len(images) + [{"type": "text", "text": prompt}]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    options = {}
    return text, images, options


def processed(text, images, options):
    return processor(text=[text], images=[images], add_special_tokens=True, return_tensors="pt", **options)


from transformers import AutoModelForImageTextToText

from visual_depth import Pool, apply

model = AutoModelForImageTextToText.from_pretrained('/srv/study/tiny', revision=None, dtype='float32', device_map="auto")
undo = apply(model, processor, Pool(scale=0.5))


def reply(images, prompt):
    inputs = processed(*prepared(images, prompt)).to(model.device, model.dtype)
    tokens = model.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=5)
    return processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def worded(question="", options=()):
    """The prompt, as the study worded it."""
    lines = "\n".join(f"{chr(ord('A') + place)}. {option}" for place, option in enumerate(options))
    return '{question}\nAnswer with a single word or number.'.replace('A. {first option}\nB. {second option}', lines).replace("{question}", question)


def opened(path):
    file = Image.open(path)
    upright = ImageOps.exif_transpose(file).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    image.format = file.format
    return image


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+")
    parser.add_argument("--question", default="", required=True)
    parser.add_argument("--option", action="append", default=[])
    given = parser.parse_args()
    print(reply(list(map(opened, given.images)), worded(given.question, given.option)))
