"""What each figure is drawn from. The Snakefile reads this, so it imports no matplotlib."""

from visual_depth.names import STAGES

# What each figure's `sheet` takes, in order, as paths under tables/. The first part of a path is its kind.
TABLES = {
    "geometry": ("geometry", "stabilisation"),
    "substitution": ("substitution", "substitution_gaps"),
    "truncation": ("truncation", "controls/truncation"),
    "recovery": ("recovery", "controls/recovery"),
    "decoding": ("decoding", "stability"),
    "frontier": ("cost", "frontier", "recovery"),
    "reasoning": ("reasoning", "controls/reasoning"),
    "methods": ("methods", "method_costs", "controls/methods", "best_setting"),
}
FIGURE_OF: dict[str, str] = {stage: "frontier" if stage == "cost" else stage for stage in STAGES}


def input_name(table: str) -> str:
    return table.replace("/", "_of_")
