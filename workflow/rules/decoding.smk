"""These rules sweep the decoding strategies at each trained cut (the paper's Figures 6 and 7)."""


rule decoding:
    """Answers a shard of the samples under five decoding strategies, without and with each adapter."""
    input:
        unpack(
            steps.inputs(
                "decoding",
                model="models/{model}.parquet",
                samples="samples/{dataset}/evaluation.parquet",
                adapters="adapters/{model}/{dataset}/*/loss.parquet",
            )
        ),
    output:
        shard=steps.result("generations/decoding/{model}/{dataset}/{shard}.parquet"),
    params:
        settings=steps.settings("decoding"),
    log:
        **steps.logs("logs/decoding/{model}/{dataset}/{shard}"),
    threads: steps.threads("decoding")
    resources:
        **steps.resources_of_model("decoding", minutes=120),
    run:
        steps.make(output, threads, resources, log)


rule tables_decoding:
    """Summarises each strategy's scores, and their coefficient of variation."""
    input:
        unpack(steps.inputs("tables_decoding", scores="scores/decoding/*/*.parquet")),
    output:
        decoding=steps.result("tables/decoding.parquet"),
        decoding_samples=steps.result("tables/decoding_samples.parquet"),
        controls_of_decoding=steps.result("tables/controls/decoding.parquet"),
        stability=steps.result("tables/stability.parquet"),
    params:
        settings=steps.settings("tables_decoding"),
    log:
        **steps.logs("logs/tables_decoding"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule fig_decoding:
    """Draws each strategy's agreement with base, and the spread between the strategies."""
    localrule: True
    input:
        unpack(steps.inputs("fig_decoding", decoding="tables/decoding.parquet", stability="tables/stability.parquet")),
    output:
        png=steps.figure("figures/decoding.png"),
        pdf=steps.result("figures/decoding.pdf"),
        receipt=steps.result("cache/receipts/decoding.parquet"),
    params:
        settings=steps.settings("fig_decoding"),
    log:
        **steps.logs("logs/fig_decoding"),
    resources:
        mem_mb=steps.memory(2000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)
