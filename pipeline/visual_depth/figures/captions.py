"""How to read each figure. Imports nothing, so that the workflow can use it."""

CAPTIONS: dict[str, str] = {
    "geometry": (
        "The geometry of image and text tokens in each state of the decoder, with text also without its "
        "first token, an attention sink. A ring marks the state from which a metric stays settled."
    ),
    "substitution": (
        "Agreement with the unmodified model when the image or text tokens of a target state are replaced by "
        "those of an earlier source state, by cell and by the gap between them. Image tokens in the last "
        "state are never read, so the curves leave those cells out, with the gaps that only that column has. If "
        "another image scores as well as the right one, the later layers ignore the image."
    ),
    "truncation": (
        "Scores when only the layers up to the cut see the image tokens, against the unmodified model (base) "
        "and against the truth, and how far the first token's distribution moves. A curve shows use of the "
        "image only where it rises above the controls in the grey margin."
    ),
    "recovery": (
        "Scores at each cut with and without a distilled adapter, and the paired gain. The adapter at cut 0 "
        "never sees the image, so its level is what style alone earns."
    ),
    "decoding": (
        "Agreement with the unmodified model's greedy output under five strategies, without and with "
        "the adapter. The lower the coefficient of variation, the less the strategy matters."
    ),
    "frontier": (
        "Quality against the decoder's cost for a cut, a cut with its adapter, FastV and random image "
        "tokens: up and to the left is better. Beside it is the whole cost by cut; no cut saves on vision."
    ),
    "reasoning": (
        "How closely each section of a chain follows the unmodified model's at each cut, and direct "
        "answers against the chain's conclusions. Read both beside the controls in the grey margin, and "
        "beside the share of sections that could not be parsed."
    ),
    "methods": (
        "Quality against cost for every setting of every method, with 95% intervals: up and to the left is better. "
        "A ring marks a setting that no other beats in both. A method is worth having only where it rises above "
        "the two baselines, random pruning and lower resolution. The last panel leaves out the vision tower."
    ),
}
