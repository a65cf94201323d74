"""These rules train a LoRA adapter for each cut and measure what it recovers (the paper's Figure 5)."""


rule teacher:
    """Generates base's replies to a shard of the training samples, which every adapter learns from."""
    input:
        unpack(steps.inputs("teacher", model="models/{model}.parquet", samples="samples/{dataset}/training.parquet")),
    output:
        shard=steps.result("generations/teacher/{model}/{dataset}/{shard}.parquet"),
    params:
        settings=steps.settings("teacher"),
    log:
        **steps.logs("logs/teacher/{model}/{dataset}/{shard}"),
    threads: steps.threads("teacher")
    resources:
        **steps.resources_of_model("teacher", minutes=60),
    run:
        steps.make(output, threads, resources, log)


rule distil:
    """Trains the LoRA adapter of one cut or setting on base's replies."""
    input:
        unpack(
            steps.inputs(
                "distil",
                model="models/{model}.parquet",
                samples="samples/{dataset}/training.parquet",
                targets="generations/teacher/{model}/{dataset}/*.parquet",
                ranking="generations/calibration/{model}/{dataset}/*.parquet",
            )
        ),
    output:
        loss=steps.result("adapters/{model}/{dataset}/{adapter}/loss.parquet"),
        weights=steps.result("adapters/{model}/{dataset}/{adapter}/adapter_model.safetensors"),
        config=steps.result("adapters/{model}/{dataset}/{adapter}/adapter_config.json"),
        record=steps.result("adapters/{model}/{dataset}/{adapter}/visual_depth.json"),
    params:
        settings=steps.settings("distil"),
    log:
        **steps.logs("logs/distil/{model}/{dataset}/{adapter}"),
    threads: steps.threads("distil")
    resources:
        **steps.resources_of_model("distil", minutes=240),
    run:
        steps.make(output, threads, resources, log)


rule recovery:
    """Answers a shard of the samples at each trained cut, without and with its adapter."""
    input:
        unpack(
            steps.inputs(
                "recovery",
                model="models/{model}.parquet",
                samples="samples/{dataset}/evaluation.parquet",
                adapters="adapters/{model}/{dataset}/*/loss.parquet",
            )
        ),
    output:
        shard=steps.result("generations/recovery/{model}/{dataset}/{shard}.parquet"),
    params:
        settings=steps.settings("recovery"),
    log:
        **steps.logs("logs/recovery/{model}/{dataset}/{shard}"),
    threads: steps.threads("recovery")
    resources:
        **steps.resources_of_model("recovery", minutes=60),
    run:
        steps.make(output, threads, resources, log)


rule tables_recovery:
    """Summarises the scores at each trained cut, and each adapter's paired gain."""
    input:
        unpack(steps.inputs("tables_recovery", scores="scores/recovery/*/*.parquet")),
    output:
        recovery=steps.result("tables/recovery.parquet"),
        recovery_samples=steps.result("tables/recovery_samples.parquet"),
        controls_of_recovery=steps.result("tables/controls/recovery.parquet"),
    params:
        settings=steps.settings("tables_recovery"),
    log:
        **steps.logs("logs/tables_recovery"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule fig_recovery:
    """Draws the scores against the cut, without and with the adapter."""
    localrule: True
    input:
        unpack(
            steps.inputs(
                "fig_recovery",
                recovery="tables/recovery.parquet",
                controls_of_recovery="tables/controls/recovery.parquet",
            )
        ),
    output:
        png=steps.figure("figures/recovery.png"),
        pdf=steps.result("figures/recovery.pdf"),
        more_png=steps.figure("figures/recovery_more.png"),
        more_pdf=steps.result("figures/recovery_more.pdf"),
        receipt=steps.result("cache/receipts/recovery.parquet"),
    params:
        settings=steps.settings("fig_recovery"),
    log:
        **steps.logs("logs/fig_recovery"),
    resources:
        mem_mb=steps.memory(2000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)
