"""These rules account for each cut's FLOPs, and set it against token pruning (the paper's Figure 8)."""


rule measure_cuts:
    """Counts the FLOPs of every cut, and times some of them."""
    input:
        unpack(
            steps.inputs(
                "measure_cuts",
                model="models/{model}.parquet",
                samples="samples/{dataset}/evaluation.parquet",
                replies="generations/*/{model}/{dataset}/*.parquet",
            )
        ),
    output:
        costs=steps.result("costs/{model}/{dataset}.parquet"),
    params:
        settings=steps.settings("measure_cuts"),
    log:
        **steps.logs("logs/measure_cuts/{model}/{dataset}"),
    threads: steps.threads("measure_cuts")
    resources:
        **steps.resources_of_model("measure_cuts", minutes=60),
    run:
        steps.make(output, threads, resources, log)


rule table_of_costs:
    """Gathers the FLOPs and times of every model's cuts into one table."""
    localrule: True
    input:
        unpack(steps.inputs("table_of_costs", costs="costs/*/*.parquet")),
    output:
        cost=steps.result("tables/cost.parquet"),
    params:
        settings=steps.settings("table_of_costs"),
    log:
        **steps.logs("logs/table_of_costs"),
    resources:
        mem_mb=steps.memory(1000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule equal_flops_pruning:
    """Answers a shard of the samples at each cut, and with FastV and random pruning at that cut's FLOPs."""
    input:
        unpack(
            steps.inputs(
                "equal_flops_pruning",
                model="models/{model}.parquet",
                samples="samples/{dataset}/evaluation.parquet",
            )
        ),
    output:
        shard=steps.result("generations/cost/{model}/{dataset}/{shard}.parquet"),
    params:
        settings=steps.settings("equal_flops_pruning"),
    log:
        **steps.logs("logs/equal_flops_pruning/{model}/{dataset}/{shard}"),
    threads: steps.threads("equal_flops_pruning")
    resources:
        **steps.resources_of_model("equal_flops_pruning", minutes=60),
    run:
        steps.make(output, threads, resources, log)


rule tables_frontier:
    """Summarises the scores of the cuts and of the pruning at equal FLOPs."""
    input:
        unpack(steps.inputs("tables_frontier", scores="scores/cost/*/*.parquet")),
    output:
        frontier=steps.result("tables/frontier.parquet"),
        cost_samples=steps.result("tables/cost_samples.parquet"),
        controls_of_cost=steps.result("tables/controls/cost.parquet"),
    params:
        settings=steps.settings("tables_frontier"),
    log:
        **steps.logs("logs/tables_frontier"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule fig_frontier:
    """Draws quality against FLOPs, and how the FLOPs divide among vision, prefill and decoding."""
    localrule: True
    input:
        unpack(
            steps.inputs(
                "fig_frontier",
                cost="tables/cost.parquet",
                frontier="tables/frontier.parquet",
                recovery="tables/recovery.parquet",
            )
        ),
    output:
        png=steps.figure("figures/frontier.png"),
        pdf=steps.result("figures/frontier.pdf"),
        receipt=steps.result("cache/receipts/frontier.parquet"),
    params:
        settings=steps.settings("fig_frontier"),
    log:
        **steps.logs("logs/fig_frontier"),
    resources:
        mem_mb=steps.memory(2000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)
