"""These rules draw the study's conclusions from its scores and costs."""


rule recommendation:
    """Names the shallowest cut that is confirmed to keep the quality, for each model and dataset."""
    input:
        unpack(
            steps.inputs(
                "recommendation",
                scores="scores/*/*/*.parquet",
                costs="costs/*/*.parquet",
                stabilisation="tables/stabilisation.parquet",
            )
        ),
    output:
        recommendation=steps.result("tables/recommendation.parquet"),
    params:
        settings=steps.settings("recommendation"),
    log:
        **steps.logs("logs/recommendation"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule tables_changes:
    """Sets each setting's replies beside base's, and breaks its quality down by subset and by field."""
    input:
        unpack(
            steps.inputs(
                "tables_changes",
                scores="scores/*/*/*.parquet",
                answers="tables/*.parquet",
            )
        ),
    output:
        changes=steps.result("tables/changes.parquet"),
        subsets=steps.result("tables/subsets.parquet"),
    params:
        settings=steps.settings("tables_changes"),
    log:
        **steps.logs("logs/tables_changes"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule claims:
    """Gives a verdict on each of the paper's claims."""
    input:
        unpack(
            steps.inputs(
                "claims",
                models="models/*.parquet",
                scores="scores/*/*/*.parquet",
                costs="costs/*/*.parquet",
                geometry="tables/*.parquet",
            )
        ),
    output:
        claims=steps.result("tables/claims.parquet"),
    params:
        settings=steps.settings("claims"),
    log:
        **steps.logs("logs/claims"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule report_page:
    """Writes the answers, the figures, some samples and the provenance into one HTML page."""
    localrule: True
    input:
        unpack(
            steps.inputs(
                "report_page",
                models="models/*.parquet",
                samples="samples/*/evaluation.parquet",
                scores="scores/*/*/*.parquet",
                tables="tables/*.parquet",
                figures="cache/receipts/*.parquet",
            )
        ),
    output:
        page=report(steps.result("report.html"), category="Report"),
        receipt=steps.result("cache/receipts/report.parquet"),
    params:
        settings=steps.settings("report_page"),
    log:
        **steps.logs("logs/report_page"),
    resources:
        mem_mb=steps.memory(4000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)
