"""Prints one image's answer at every cut."""

from pathlib import Path

from visual_depth.data.images import open_image_file
from visual_depth.methods.cuts import Cut


def main(image: Path, prompt: str, model: str, max_new_tokens: int) -> None:
    picture = open_image_file(image)

    from visual_depth.backends.engine.loading import load_model  # After the image, whose faults should show at once.

    vlm = load_model(model)
    outputs = vlm.sweep([picture], prompt, [Cut(cut) for cut in range(vlm.layers + 1)], max_new_tokens)
    print(f"cut  answer (0 never sees the image; {vlm.layers} is the uncut model)")
    for cut, output in enumerate(outputs):
        print(f"{cut:3}  {output.text!r}")
