"""How long the prompts' images and the replies really were."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import pyarrow.parquet as pq

from visual_depth.store.parquet import Footer

COLUMNS = ["control", "form", "image_tokens", "token_ids"]


def lengths_of(shards: Mapping[Path, Footer]) -> str | None:
    """In words: the range of a sample's image tokens, and how many replies were stopped before they had ended."""
    image_tokens, counts, limit = set[int](), Counter[tuple[str, bool]](), None
    for path, footer in shards.items():
        limit = footer.provenance["settings"].get("max_new_tokens")
        for row in pq.read_table(path, columns=COLUMNS).to_pylist():
            image_tokens.add(row["image_tokens"])
            if limit and row["form"] not in ("letter", "chain") and row["control"] in (None, "base"):
                counts[row["control"] or "other", len(row["token_ids"]) >= limit] += 1
    if not image_tokens - {None}:
        return None
    least, most = min(image_tokens), max(image_tokens)
    words = f"{least:,}{f' to {most:,}' * (most > least)} image tokens a sample"
    if counts:
        base, other = (
            f"{counts[kind, True]:,} of {counts[kind, True] + counts[kind, False]:,}" for kind in ("base", "other")
        )
        words += f"; {base} replies of base and {other} others reached max_new_tokens ({limit})"
    return words
