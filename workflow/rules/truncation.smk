"""These rules sweep the layer after which the image tokens are dropped (the paper's Figure 4)."""


rule truncation:
    """Answers a shard of the samples at each cut, and under the controls."""
    input:
        unpack(
            steps.inputs(
                "truncation",
                model="models/{model}.parquet",
                samples="samples/{dataset}/evaluation.parquet",
            )
        ),
    output:
        shard=steps.result("generations/truncation/{model}/{dataset}/{shard}.parquet"),
    params:
        settings=steps.settings("truncation"),
    log:
        **steps.logs("logs/truncation/{model}/{dataset}/{shard}"),
    threads: steps.threads("truncation")
    resources:
        **steps.resources_of_model("truncation", minutes=60),
    run:
        steps.make(output, threads, resources, log)


rule tables_truncation:
    """Summarises the scores at each cut."""
    input:
        unpack(steps.inputs("tables_truncation", scores="scores/truncation/*/*.parquet")),
    output:
        truncation=steps.result("tables/truncation.parquet"),
        truncation_samples=steps.result("tables/truncation_samples.parquet"),
        controls_of_truncation=steps.result("tables/controls/truncation.parquet"),
    params:
        settings=steps.settings("tables_truncation"),
    log:
        **steps.logs("logs/tables_truncation"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule fig_truncation:
    """Draws the scores against the cut."""
    localrule: True
    input:
        unpack(
            steps.inputs(
                "fig_truncation",
                truncation="tables/truncation.parquet",
                controls_of_truncation="tables/controls/truncation.parquet",
            )
        ),
    output:
        png=steps.figure("figures/truncation.png"),
        pdf=steps.result("figures/truncation.pdf"),
        more_png=steps.figure("figures/truncation_more.png"),
        more_pdf=steps.result("figures/truncation_more.pdf"),
        receipt=steps.result("cache/receipts/truncation.parquet"),
    params:
        settings=steps.settings("fig_truncation"),
    log:
        **steps.logs("logs/fig_truncation"),
    resources:
        mem_mb=steps.memory(2000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)
