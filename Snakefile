"""How much processing do a vision-language model's image tokens need? `snakemake all` finds out."""


configfile: workflow.basedir + "/config.yaml"


include: "workflow/rules/common.smk"
include: "workflow/rules/progress.smk"
include: "workflow/rules/sources.smk"
include: "workflow/rules/geometry.smk"
include: "workflow/rules/distillation.smk"
include: "workflow/rules/generation.smk"
include: "workflow/rules/tables.smk"
include: "workflow/rules/figures.smk"
include: "workflow/rules/decisions.smk"


rule all:
    default_target: True
    input:
        lambda _: [at(path) for path in jobs.targets],


onstart:
    with readable_errors():
        cancel_abandoned_runs()
        preflight.before_running(jobs, jobs_to_run())
        keep_what_still_serves(jobs_to_run(), freshness)
    from visual_depth.study.too_few import too_few_samples

    print(*study.notices(), *too_few_samples(study), sep="\n", file=sys.stderr)
    bars.enter_context(progress_bar())


onerror:
    bars.close()


onsuccess:
    bars.close()
    if not workflow.remote_exec:
        print(*the_answer(), sep="\n", file=sys.stderr)
