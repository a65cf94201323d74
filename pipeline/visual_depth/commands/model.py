"""Implements `check`, which compares the engine with the stock model, and `try`, which answers at every cut."""

from pathlib import Path

from visual_depth.data.images import open_image_file, pattern
from visual_depth.errors import InputError
from visual_depth.methods.cuts import Cut
from visual_depth.requests import Turn
from visual_depth.store.identity import dtype_name

PROMPT = "What is shown here?"


def check(
    model: str, images: list[Path] | None, revision: str | None, dtype: str, device: str, quantization: str | None
) -> None:
    if images:
        turns = [Turn(tuple(map(open_image_file, images)), PROMPT, name="your images")]
    else:  # Several images are laid out in another way than one.
        wide, tall = pattern(640, 320), pattern(300, 450)
        turns = [Turn((wide,), PROMPT, name="one image"), Turn((tall, wide), PROMPT, name="two images")]

    from visual_depth.backends.checking import largest_difference
    from visual_depth.backends.loading import load_model  # After the images, whose errors should show at once.

    vlm = load_model(model, revision=revision, dtype=dtype, device=device, quantization=quantization)
    precision, why = dtype_name(vlm.model.dtype), vlm.family.why_no_decoder_steps
    runs = f"through stock `generate` ({why})" if why else f"{vlm.layers} layers"
    print(f"{model}: {vlm.model.config.model_type}, {runs}, {precision} on {vlm.model.device.type}")
    for turn in turns:
        found, allowed = largest_difference(vlm, turn, f"model {model!r}")
        print(f"  {turn.name}: the largest difference is {found:.2g}", flush=True)
    print(f"The engine agrees with the stock model: {precision} allows {allowed}.")


def try_cuts(image: Path, prompt: str, model: str, max_new_tokens: int) -> None:
    picture = open_image_file(image)

    from visual_depth.backends.loading import load_model  # After the image, whose errors should show at once.

    vlm = load_model(model)
    if reason := vlm.family.why_no_decoder_steps:
        raise InputError(f"model '{model}' cannot be cut: {reason}")
    outputs = vlm.sweep([picture], prompt, [Cut(cut) for cut in range(vlm.layers + 1)], max_new_tokens)
    print(f"cut  answer (0 never sees the image; {vlm.layers} is the uncut model)")
    for cut, output in enumerate(outputs):
        print(f"{cut:3}  {output.text!r}")
