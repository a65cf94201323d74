"""The recommended cut, the best setting, the verdicts on the paper's claims, and the report that leads with them."""

from visual_depth.spec.invocation import Invocation


rule recommendation:
    input:
        inputs_for(layout.table("recommendation")),
    output:
        **files(layout.table("recommendation")),
    params:
        job=arguments_for(layout.table("recommendation")),
    log:
        at("logs/recommendation.log"),
    benchmark:
        at("logs/recommendation.tsv")
    threads: 1
    resources:
        **cpu_job(8000),
    shell:
        COMMAND


rule best_setting:
    input:
        inputs_for(layout.table("best_setting")),
    output:
        **files(layout.table("best_setting")),
    params:
        job=arguments_for(layout.table("best_setting")),
    log:
        at("logs/best_setting.log"),
    benchmark:
        at("logs/best_setting.tsv")
    threads: 1
    resources:
        **cpu_job(8000),
    shell:
        COMMAND


rule claims:
    input:
        inputs_for(layout.table("claims")),
    output:
        **files(layout.table("claims")),
    params:
        job=arguments_for(layout.table("claims")),
    log:
        at("logs/claims.log"),
    benchmark:
        at("logs/claims.tsv")
    threads: 1
    resources:
        **cpu_job(8000),
    shell:
        COMMAND


rule report_page:
    localrule: True
    input:
        inputs_for(layout.REPORT),
    output:
        page=report(at(layout.REPORT["page"]), category="Report"),
        receipt=at(layout.REPORT["receipt"]),
    params:
        job=arguments_for(layout.REPORT),
        invocation=lambda _: Invocation.of_this_process(study.config).model_dump_json(),
    log:
        at("logs/report.log"),
    benchmark:
        at("logs/report.tsv")
    threads: 1
    resources:
        **cpu_job(),
    shell:
        COMMAND + " --invocation {params.invocation:q}"
