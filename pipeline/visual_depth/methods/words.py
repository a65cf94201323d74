"""Describing a setting in plain words. The description comes from the setting's entry, so no code of a user's runs."""

from collections.abc import Mapping
from typing import Any

KEEPS = "Of the image tokens, {share:.0%} "
WORDS = {
    "Cut": "The image tokens are dropped after layer {layer} of the language model.",
    "Resolution": "The model sees each side of an image at about {scale:.0%} of its usual length.",
    "Downscale": "Each image is first shrunk, so that its longer side has at most {longest_edge:,} pixels.",
    "Dpi": "Each page of a PDF, and any image that states a higher resolution, is first shrunk to {dpi} dpi.",
    "Pool": "Neighbouring image tokens are averaged, which leaves {scale:.0%} of each side of their grid.",
    "KeepRandom": KEEPS + "are chosen at random to enter the language model.",
    "FastV": KEEPS + "stay after layer {layer}: those that the prompt attends to most.",
    "Dart": KEEPS + "stay after layer {layer}: those that repeat the others least.",
    "DivPrune": KEEPS + "enter the language model, chosen to differ from each other.",
    "CDPruner": KEEPS + "enter the language model, chosen to differ from each other and to match the text.",
    "VisionZip": KEEPS
    + "enter the language model: those that the vision tower attends to most, and a few merged ones.",
    "SCOPE": KEEPS + "enter the language model, chosen to cover the image best.",
    "PyramidDrop": KEEPS + "of those that are left stay after each quarter of the language model.",
    "SparseVLM": KEEPS + "stay on average, chosen in three steps by the words of the question.",
    "ShortV": "The image tokens skip the {frozen} layers of the language model that need them least.",
    "PixelPrune": "The parts of an image that repeat their neighbours skip the vision tower.",
    "ToMe": "Similar patches of an image are merged inside the vision tower.",
}
PRECISIONS = {
    "dtype": "The model runs in {dtype}.",
    "tower": "The vision tower multiplies in 8-bit integers, on a CPU.",
    "decoder": "The language model's weights are held in 4 bits (NF4), which needs bitsandbytes.",
}


def in_words(entry: Mapping[str, Any]) -> str:
    match entry["use"]:
        case "Then":
            return f"{in_words(entry['first'])} {in_words(entry['second'])}"
        case "Cascade":
            again = f"it is asked again. {in_words(entry['then'])}" if entry["then"] else "the unchanged model answers."
            return f"{in_words(entry['first'])} If the reply's confidence is under {entry['threshold']:g}, {again}"
        case "Cut" if entry["layer"] == 0:
            return "The image tokens are dropped before the language model, which never sees the image."
        case "Options":
            names = [*(entry["body"] or ()), *["detail"] * bool(entry["detail"])]
            return f"Each request also sets {' and '.join(names)}."
        case "Served":
            model = f"the model '{entry['source']}'" if entry["source"] else "the server"
            return f"The requests go to {model}{f' at {place}' if (place := entry['endpoint']) else ''}."
        case "Precision":
            return " ".join(words.format(**entry) for name, words in PRECISIONS.items() if entry[name])
        case "Model":
            revision = f" at revision {commit}" if (commit := entry["pinned"].get("revision")) else ""
            options = "" if entry["processor"] is None else f", with the processor options {entry['processor']}"
            return f"Another model answers: '{entry['source']}'{revision}{options}."
        case use:
            return WORDS[use].format(**entry) if use in WORDS else f"It runs your own method, {use}."
