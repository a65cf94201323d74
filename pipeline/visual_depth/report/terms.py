"""Defines the words that the figures and the claims use. After a meaning stand its figures, unless all use it."""

TERMS: dict[str, tuple[str, ...]] = {
    "Against base": ("A reply is scored by how well it agrees with the unchanged model's, right or wrong.",),
    "Against the truth": ("It is scored by the dataset's own answer.",),
    "Noise floor": (
        "How well base agrees with a second run of itself. Rounding, or a server that varies, can put it under 1. No "
        "setting can be expected to agree better.",
    ),
    "No image, wrong image": (
        "Base without the image, or with another sample's. A score at that level owes nothing to the image.",
    ),
    "Chance": ("What guessing among the options scores.",),
    "Semantic similarity": ("The cosine between the sentence embeddings of a reply and of its reference.",),
    "FLOPs": ("The floating-point operations of one reply. A GFLOP is a billion of them.", "methods", "frontier"),
    "Tower": ("The part of the model that turns an image into image tokens.", "methods", "frontier"),
    "Prefill, decode": ("The one pass over the prompt, and the writing of the reply's tokens.", "methods", "frontier"),
    "Cut": ("At cut k, layers 1 to k see the image tokens.", "truncation", "recovery", "frontier", "reasoning"),
    "State": ("What the tokens hold after so many layers. State 0 is the embeddings.", "geometry", "substitution"),
    "Sink": (
        "The prompt's first token. It draws much attention and grows far larger than the others, which holds the "
        "text's entropy near 0.",
        *("geometry", "substitution"),
    ),
    "Entropy, effective rank": (
        "How evenly the tokens' variance is spread over directions, and how many equal directions would give that.",
        "geometry",
    ),
    "Intrinsic dimension": ("The dimension that the distances between neighbouring tokens suggest.", "geometry"),
    "Curvature": ("The angle between one step of a path through the states and the next.", "geometry"),
    "Unit-token, normalised": (
        "Measured with each token scaled to length 1, or as a share of the largest possible entropy.",
        "geometry",
    ),
    "Stabilisation layer": ("The state from which a metric stays near its later median.", "geometry"),
    "Source, target, gap": (
        "The tokens of the source state take the place of those at the target. The gap is the layers between them.",
        "substitution",
    ),
    "keep_sink, sink kept": ("The text's states are replaced, but for the first token's.", "substitution"),
    "keep_last, last position kept": (
        "The text's states are replaced, but for the last token's, from which the reply is predicted.",
        "substitution",
    ),
    "wrong_donor": ("The image's states are replaced by those of another image.", "substitution"),
    "First-token KL": ("How far the first token's distribution is from base's.", "truncation"),
    "Adapter": ("LoRA weights that were trained to make a cut model reply as base does.", "recovery", "decoding"),
    "Style alone": ("An adapter at cut 0, which never sees the image and so can learn only base's style.", "recovery"),
    "Paired gain": ("The score with the adapter less the score without it, on the same samples.", "recovery"),
    "Coefficient of variation": ("The standard deviation of the strategies' scores over their mean.", "decoding"),
    "FastV, random keep": (
        "Ways to drop image tokens early, by the attention that they get or at random, here at the cost of each cut.",
        "frontier",
    ),
    "Chain": ("A reply in four parts: a summary, a caption, the reasoning and a conclusion.", "reasoning"),
}
