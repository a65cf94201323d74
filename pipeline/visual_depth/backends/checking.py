"""Whether a local model is run as plain transformers runs it."""

from visual_depth.backends.engine import self_check
from visual_depth.backends.engine.vlm import VLM
from visual_depth.backends.stock.whole import TOLERANCES, StockModel
from visual_depth.errors import InputError
from visual_depth.requests import Turn


def largest_difference(model: VLM | StockModel, turn: Turn, name: str) -> tuple[float, float]:
    """And the most that is allowed. More is an error."""
    if isinstance(model, VLM):
        return self_check.check(model, turn, name).size, self_check.TOLERANCES[model.model.dtype]
    found, allowed = model.difference_from_stock(turn), TOLERANCES[model.model.dtype]
    if not found <= allowed:
        raise InputError(
            f"self-check failed for {name} on {turn.name or 'the prompt'}: its logits differ from the stock model's by "
            f"{found:.2g} of their spread, and {allowed} is allowed. This checkpoint is not run correctly"
        )
    return found, allowed
