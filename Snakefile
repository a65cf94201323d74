"""How much processing do a vision-language model's image tokens need? `snakemake all` finds out.

`snakemake --list-rules` describes each step, and docs/extend-the-workflow.md shows how to add your own.
"""

from visual_depth.workflow.steps import Steps

# A config of the user's takes the place of the demo's, and is not merged into it.
if not (workflow.configfiles and (config or workflow.config_settings.overwrite_config)):

    configfile: f"{workflow.current_basedir}/config.yaml"


steps = Steps.of(workflow, config)


include: "workflow/rules/inputs.smk"
include: "workflow/rules/geometry.smk"
include: "workflow/rules/substitution.smk"
include: "workflow/rules/truncation.smk"
include: "workflow/rules/distillation.smk"
include: "workflow/rules/decoding.smk"
include: "workflow/rules/flops.smk"
include: "workflow/rules/reasoning.smk"
include: "workflow/rules/methods.smk"
include: "workflow/rules/scoring.smk"
include: "workflow/rules/conclusions.smk"


rule all:
    """Makes every table and figure of the study, and its report."""
    default_target: True
    input:
        steps.targets,
