"""These rules test whether a reasoning chain makes up for a cut (the paper's fifth question)."""


rule reasoning:
    """Answers a shard of the choice questions at each cut, directly and through a reasoning chain."""
    input:
        unpack(
            steps.inputs(
                "reasoning",
                model="models/{model}.parquet",
                samples="samples/{dataset}/evaluation.parquet",
            )
        ),
    output:
        shard=steps.result("generations/reasoning/{model}/{dataset}/{shard}.parquet"),
    params:
        settings=steps.settings("reasoning"),
    log:
        **steps.logs("logs/reasoning/{model}/{dataset}/{shard}"),
    threads: steps.threads("reasoning")
    resources:
        **steps.resources_of_model("reasoning", minutes=120),
    run:
        steps.make(output, threads, resources, log)


rule tables_reasoning:
    """Summarises the scores of the direct answers and of each section of the chains."""
    input:
        unpack(steps.inputs("tables_reasoning", scores="scores/reasoning/*/*.parquet")),
    output:
        reasoning=steps.result("tables/reasoning.parquet"),
        reasoning_samples=steps.result("tables/reasoning_samples.parquet"),
        controls_of_reasoning=steps.result("tables/controls/reasoning.parquet"),
    params:
        settings=steps.settings("tables_reasoning"),
    log:
        **steps.logs("logs/tables_reasoning"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule fig_reasoning:
    """Draws the chains' sections and the direct answers against the cut."""
    localrule: True
    input:
        unpack(
            steps.inputs(
                "fig_reasoning",
                reasoning="tables/reasoning.parquet",
                controls_of_reasoning="tables/controls/reasoning.parquet",
            )
        ),
    output:
        png=steps.figure("figures/reasoning.png"),
        pdf=steps.result("figures/reasoning.pdf"),
        more_png=steps.figure("figures/reasoning_more.png"),
        more_pdf=steps.result("figures/reasoning_more.pdf"),
        receipt=steps.result("cache/receipts/reasoning.parquet"),
    params:
        settings=steps.settings("fig_reasoning"),
    log:
        **steps.logs("logs/fig_reasoning"),
    resources:
        mem_mb=steps.memory(2000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)
