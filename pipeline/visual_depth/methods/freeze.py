"""The step that lets image tokens be read without being processed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from visual_depth.methods.method import Step
from visual_depth.methods.tokens import Tokens

if TYPE_CHECKING:
    from visual_depth.engine.seen import Seen


@dataclass(frozen=True)
class Freeze(Step):
    """From here on the image tokens give their keys and values, and pass unchanged. `frozen=False` ends that."""

    frozen: bool = True

    trusted = True

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        images = tokens.is_image
        images[-1] = False  # The reply is written from the last token.
        return tokens.replace(frozen=tokens.frozen.masked_fill(images, self.frozen))
