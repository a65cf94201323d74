"""Reading base's residual stream."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.encoder import Prompt
from visual_depth.backends.engine.instruments import check_finite
from visual_depth.backends.engine.prefill import Path, prefill
from visual_depth.methods.method import Method, Step
from visual_depth.methods.tokens import Seen, Tokens


def base_states(decoder: Decoder, prompts: Sequence[tuple[Prompt, Collection[int]]]) -> list[dict[int, Tensor]]:
    """Returns base's states for each prompt, at the depths that are asked of it."""
    recorders = [_Recorder(frozenset(wanted), number) for number, (_, wanted) in enumerate(prompts)]
    if prompts:
        paths = [Path(prompt, recorder) for (prompt, _), recorder in zip(prompts, recorders, strict=True)]
        for last_state in prefill(decoder, paths, decoding=False).last_states:
            check_finite(last_state, "the states")  # What overflows in the residual stream stays so to the end.
    return [recorder.states for recorder in recorders]


@dataclass(frozen=True)
class _Recorder(Method):
    wanted: frozenset[int]
    number: int  # Keeps the recorders of different prompts apart.
    states: dict[int, Tensor] = field(default_factory=dict, compare=False, repr=False)

    def steps(self, layers: int) -> list[Step]:
        return [_Record(state, self) for state in self.wanted]


@dataclass(frozen=True)
class _Record(Step):
    recorder: _Recorder

    trusted = True

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        self.recorder.states[self.after] = tokens.states
        return tokens
