"""How much processing do a vision-language model's image tokens need? `snakemake all` finds out."""


configfile: workflow.basedir + "/config.yaml"


include: "workflow/rules/study.smk"
include: "workflow/rules/jobs.smk"
include: "workflow/rules/progress.smk"


rule all:
    default_target: True
    input:
        lambda _: [at(path) for path in jobs.targets],


onstart:
    with readable_errors():
        preflight.before_running(jobs, jobs_to_run(), workers())
        until_the_end.enter_context(lock(jobs.root))
        cancel_abandoned_runs()
        record_own_needs()
        keep_what_still_serves(jobs_to_run(), freshness)
    print(*notices(study), sep="\n", file=sys.stderr)
    until_the_end.enter_context(progress_bar())


onerror:
    until_the_end.close()
    if not workflow.remote_exec:
        print(*what_is_kept(), sep="\n", file=sys.stderr)


onsuccess:
    until_the_end.close()
    if not workflow.remote_exec:
        print(*the_answer(), sep="\n", file=sys.stderr)
