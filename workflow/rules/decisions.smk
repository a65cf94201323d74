"""The recommended cut, the verdicts on the paper's claims, and the report that leads with them."""

from visual_depth.spec.names import STAGES


def scores_of(*stages):
    return [file for stage in stages for file in per_pair(f"scores/{stage}", stage)]


def tables_if_run(stage, *names):
    return [table(name) for name in names] if stage in study.stages else []


def model_cards(_):
    return sorted({at(f"models/{pair.model}.parquet") for pair in study.pairs(*STAGES)})


rule recommendation:
    input:
        lambda _: scores_of("truncation", "recovery"),
        lambda _: per_pair("costs", "truncation", "recovery"),
        lambda _: tables_if_run("geometry", "stabilisation"),
    output:
        table("recommendation"),
    params:
        settings=sliced("recommendation", lambda _: settings.for_recommendation(study)),
    log:
        at("logs/recommendation.log"),
    benchmark:
        at("logs/recommendation.tsv")
    threads: 1
    resources:
        **cpu_job(8000),
    shell:
        command("recommendation")


rule claims:
    input:
        model_cards,
        lambda _: scores_of(*VARIANT_KEYS),
        lambda _: per_pair("costs", *COSTED_STAGES),
        lambda _: tables_if_run("geometry", "geometry_samples", "stabilisation"),
    output:
        table("claims"),
    params:
        settings=sliced("claims", lambda _: settings.for_claims(study)),
    log:
        at("logs/claims.log"),
    benchmark:
        at("logs/claims.tsv")
    threads: 1
    resources:
        **cpu_job(8000),
    shell:
        command("claims")


rule report_page:
    localrule: True
    input:
        model_cards,
        [table(name) for name in ("recommendation", "claims", "controls")],
        lambda _: tables_if_run("truncation", "truncation") + scores_of("truncation"),
        lambda _: [figure_files(FIGURE_OF[stage])[0] for stage in study.stages],
        lambda _: sorted({at(f"samples/{pair.dataset}/evaluation.parquet") for pair in study.pairs(*STAGES)}),
    output:
        report(at("report.html"), category="Report"),
    params:
        settings=sliced("report", lambda _: settings.for_report(study)),
    log:
        at("logs/report.log"),
    benchmark:
        at("logs/report.tsv")
    threads: 1
    resources:
        **cpu_job(),
    shell:
        command("report")
