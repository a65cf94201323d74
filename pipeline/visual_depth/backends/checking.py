"""The check that a local model is run as plain transformers runs it."""

from visual_depth.backends.engine import self_check
from visual_depth.backends.engine.feature_check import Disagreement
from visual_depth.backends.engine.vlm import VLM
from visual_depth.backends.stock.whole import TOLERANCES, StockModel
from visual_depth.errors import InputError
from visual_depth.requests import Turn
from visual_depth.store.identity import dtype_name


def largest_difference(model: VLM | StockModel, turn: Turn, name: str) -> tuple[float, float]:
    """Returns the largest difference from the stock model, and the most that is allowed. More is an error."""
    dtype = model.model.dtype
    try:
        if isinstance(model, VLM):
            return self_check.check(model, turn).size, self_check.TOLERANCES[dtype]
        if not (found := model.difference_from_stock(turn)) <= TOLERANCES[dtype]:
            allowed = f"{dtype_name(dtype)} allows {TOLERANCES[dtype]}"
            raise Disagreement(f"{found:.2g} of their spread in the logits, and {allowed}")
        return found, TOLERANCES[dtype]
    except Disagreement as difference:
        raise InputError(
            f"self-check failed for {name} on {turn.name or 'the prompt'}: the engine differs from the stock model by "
            f"{difference}. This checkpoint or transformers release is not run correctly"
        ) from None
