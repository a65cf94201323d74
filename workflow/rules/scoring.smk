"""These rules score the replies. They load no vision-language model, so a new metric is cheap."""


rule score:
    """Scores one stage's replies against base's and against the truth, by the built-in and the added metrics."""
    input:
        unpack(
            steps.inputs(
                "score",
                replies="generations/*/{model}/{dataset}/*.parquet",
                benchmark="samples/{dataset}/evaluation.parquet",
            )
        ),
    output:
        scores=steps.result("scores/{stage}/{model}/{dataset}.parquet"),
    params:
        settings=steps.settings("score"),
    log:
        **steps.logs("logs/score/{stage}/{model}/{dataset}"),
    threads: steps.threads("score")
    resources:
        mem_mb=steps.memory(4000),
        runtime=240,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule table_of_controls:
    """Gathers the controls of every stage into one table."""
    localrule: True
    input:
        unpack(steps.inputs("table_of_controls", controls="tables/controls/*.parquet")),
    output:
        controls=steps.result("tables/controls.parquet"),
    params:
        settings=steps.settings("table_of_controls"),
    log:
        **steps.logs("logs/table_of_controls"),
    resources:
        mem_mb=steps.memory(1000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)
