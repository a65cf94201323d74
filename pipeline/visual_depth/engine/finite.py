"""Overflow would give empty or constant replies that look like results, so it stops the work."""

from torch import Tensor

from visual_depth.errors import InputError


def check_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        dtype = str(values.dtype).removeprefix("torch.")
        advice = (
            "this model overflows float16, so set its `dtype` to bfloat16 or float32"
            if dtype == "float16"
            else "the weights of the model or its adapter may be damaged"
        )
        raise InputError(f"{what} are not finite in {dtype}: {advice}")
