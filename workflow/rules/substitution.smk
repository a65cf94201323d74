"""These rules test whether the tokens of one layer can replace those of another (the paper's Figure 3)."""


rule substitution:
    """Answers a shard of the samples with each source state in place of each later target state."""
    input:
        unpack(
            steps.inputs(
                "substitution",
                model="models/{model}.parquet",
                samples="samples/{dataset}/evaluation.parquet",
            )
        ),
    output:
        shard=steps.result("generations/substitution/{model}/{dataset}/{shard}.parquet"),
    params:
        settings=steps.settings("substitution"),
    log:
        **steps.logs("logs/substitution/{model}/{dataset}/{shard}"),
    threads: steps.threads("substitution")
    resources:
        **steps.resources_of_model("substitution", minutes=240),
    run:
        steps.make(output, threads, resources, log)


rule tables_substitution:
    """Summarises the substitution grid by cell, and by the gap between source and target."""
    input:
        unpack(steps.inputs("tables_substitution", scores="scores/substitution/*/*.parquet")),
    output:
        substitution=steps.result("tables/substitution.parquet"),
        substitution_samples=steps.result("tables/substitution_samples.parquet"),
        controls_of_substitution=steps.result("tables/controls/substitution.parquet"),
        substitution_gaps=steps.result("tables/substitution_gaps.parquet"),
    params:
        settings=steps.settings("tables_substitution"),
    log:
        **steps.logs("logs/tables_substitution"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule fig_substitution:
    """Draws the substitution grid as heatmaps, and as curves against the gap."""
    localrule: True
    input:
        unpack(
            steps.inputs(
                "fig_substitution",
                substitution="tables/substitution.parquet",
                substitution_gaps="tables/substitution_gaps.parquet",
            )
        ),
    output:
        png=steps.figure("figures/substitution.png"),
        pdf=steps.result("figures/substitution.pdf"),
        receipt=steps.result("cache/receipts/substitution.parquet"),
    params:
        settings=steps.settings("fig_substitution"),
    log:
        **steps.logs("logs/fig_substitution"),
    resources:
        mem_mb=steps.memory(2000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)
