"""Defines the config's `figures`: their style, and what each of them shows."""

from typing import Annotated

from pydantic import Field

from visual_depth.config.sections import OneOrMany, Section

Names = Annotated[list[str], OneOrMany] | None


class FigureOptions(Section):
    metrics: Names = None
    """The metrics to draw. A dataset that has none of them, and by default each, shows the paper's."""
    datasets: Names = None
    """The names of the datasets to draw. By default, all of them."""
    models: Names = None
    """The names of the models to draw. By default, all of them."""
    width: Annotated[float, Field(ge=2, le=40)] | None = None
    """The width in inches, to which the panels are wrapped. By default it is 3 for each panel of a row."""


class Figures(FigureOptions):
    style: Names = None
    """A matplotlib style, by its name or its file, or a list of them."""
    geometry: FigureOptions = FigureOptions()
    """A figure's name takes its own `metrics`, `datasets`, `models` and `width`, as in `truncation: {width: 3.3}`."""
    substitution: FigureOptions = FigureOptions()
    truncation: FigureOptions = FigureOptions()
    recovery: FigureOptions = FigureOptions()
    decoding: FigureOptions = FigureOptions()
    frontier: FigureOptions = FigureOptions()
    reasoning: FigureOptions = FigureOptions()
    methods: FigureOptions = FigureOptions()
    search: FigureOptions = FigureOptions()

    def of(self, name: str) -> FigureOptions:
        """Returns a figure's own options, and for the rest those of all figures."""
        shared = self.model_dump(include=set(FigureOptions.model_fields))
        return FigureOptions(**shared | getattr(self, name).model_dump(exclude_none=True))
