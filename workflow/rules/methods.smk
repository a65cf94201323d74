"""These rules compare the ways to spend less on an image, on a grid or in a search."""


rule calibration:
    """Ranks the layers by how little they change the image tokens, for the methods that skip layers."""
    input:
        unpack(
            steps.inputs(
                "calibration",
                model="models/{model}.parquet",
                samples="samples/{dataset}/training.parquet",
            )
        ),
    output:
        shard=steps.result("generations/calibration/{model}/{dataset}/{shard}.parquet"),
    params:
        settings=steps.settings("calibration"),
    log:
        **steps.logs("logs/calibration/{model}/{dataset}/{shard}"),
    threads: steps.threads("calibration")
    resources:
        **steps.resources_of_model("calibration", minutes=60),
    run:
        steps.make(output, threads, resources, log)


rule methods:
    """Answers a shard of the samples under every setting of the grid, and under the controls."""
    input:
        unpack(
            steps.inputs(
                "methods",
                model="models/{model}.parquet",
                samples="samples/{dataset}/evaluation.parquet",
                adapters="adapters/{model}/{dataset}/*/loss.parquet",
                ranking="generations/calibration/{model}/{dataset}/*.parquet",
            )
        ),
    output:
        shard=steps.result("generations/methods/{model}/{dataset}/{shard}.parquet"),
    params:
        settings=steps.settings("methods"),
    log:
        **steps.logs("logs/methods/{model}/{dataset}/{shard}"),
    threads: steps.threads("methods")
    resources:
        **steps.resources_of_model("methods", minutes=120),
    run:
        steps.make(output, threads, resources, log)


rule measure_settings:
    """Counts the FLOPs, tokens and money of each setting of the grid, and times it."""
    input:
        unpack(
            steps.inputs(
                "measure_settings",
                model="models/{model}.parquet",
                samples="samples/{dataset}/evaluation.parquet",
                replies="generations/methods/{model}/{dataset}/*.parquet",
                ranking="generations/calibration/{model}/{dataset}/*.parquet",
            )
        ),
    output:
        costs=steps.result("costs/methods/{model}/{dataset}.parquet"),
    params:
        settings=steps.settings("measure_settings"),
    log:
        **steps.logs("logs/measure_settings/{model}/{dataset}"),
    threads: steps.threads("measure_settings")
    resources:
        **steps.resources_of_model("measure_settings", minutes=60),
    run:
        steps.make(output, threads, resources, log)


rule search:
    """Tries the settings on more and more samples, until the cheapest that keeps the quality is confirmed."""
    input:
        unpack(
            steps.inputs(
                "search",
                model="models/{model}.parquet",
                samples="samples/{dataset}/evaluation.parquet",
                adapters="adapters/{model}/{dataset}/*/loss.parquet",
                ranking="generations/calibration/{model}/{dataset}/*.parquet",
            )
        ),
    output:
        shard=steps.result("generations/search/{model}/{dataset}/0.parquet"),
        rounds=steps.result("searches/{model}/{dataset}/rounds.parquet"),
        costs=steps.result("searches/{model}/{dataset}/costs.parquet"),
        answers=steps.result("searches/{model}/{dataset}/answers.parquet"),
    params:
        settings=steps.settings("search"),
    log:
        **steps.logs("logs/search/{model}/{dataset}"),
    priority: -1  # It comes last, so that its answer ends the run and nothing waits for its cores.
    threads: steps.threads("search")
    resources:
        **steps.resources_of_model("search", minutes=240),
    run:
        steps.make(output, threads, resources, log)


rule table_of_search:
    """Gathers the rounds of every search into one table."""
    localrule: True
    input:
        unpack(steps.inputs("table_of_search", rounds="searches/*/*/rounds.parquet")),
    output:
        search=steps.result("tables/search.parquet"),
    params:
        settings=steps.settings("table_of_search"),
    log:
        **steps.logs("logs/table_of_search"),
    resources:
        mem_mb=steps.memory(1000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule tables_methods:
    """Summarises each setting's scores beside its costs, and compares the methods at equal FLOPs."""
    input:
        unpack(
            steps.inputs(
                "tables_methods",
                scores="scores/methods/*/*.parquet",
                grid_costs="costs/methods/*/*.parquet",
                search_costs="searches/*/*/costs.parquet",
            )
        ),
    output:
        methods=steps.result("tables/methods.parquet"),
        methods_samples=steps.result("tables/methods_samples.parquet"),
        controls_of_methods=steps.result("tables/controls/methods.parquet"),
        method_costs=steps.result("tables/method_costs.parquet"),
        method_differences=steps.result("tables/method_differences.parquet"),
    params:
        settings=steps.settings("tables_methods"),
    log:
        **steps.logs("logs/tables_methods"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule best_setting:
    """Names the cheapest setting that is confirmed to keep the quality, for each model and dataset."""
    input:
        unpack(
            steps.inputs(
                "best_setting",
                scores="scores/methods/*/*.parquet",
                costs="costs/methods/*/*.parquet",
                answers="searches/*/*/answers.parquet",
            )
        ),
    output:
        best_setting=steps.result("tables/best_setting.parquet"),
    params:
        settings=steps.settings("best_setting"),
    log:
        **steps.logs("logs/best_setting"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule fig_methods:
    """Draws each setting's quality against its time and FLOPs."""
    localrule: True
    input:
        unpack(
            steps.inputs(
                "fig_methods",
                methods="tables/methods.parquet",
                method_costs="tables/method_costs.parquet",
                controls_of_methods="tables/controls/methods.parquet",
                best_setting="tables/best_setting.parquet",
            )
        ),
    output:
        png=steps.figure("figures/methods.png"),
        pdf=steps.result("figures/methods.pdf"),
        receipt=steps.result("cache/receipts/methods.parquet"),
    params:
        settings=steps.settings("fig_methods"),
    log:
        **steps.logs("logs/fig_methods"),
    resources:
        mem_mb=steps.memory(2000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule fig_search:
    """Draws how each setting's bounds narrowed during the search."""
    localrule: True
    input:
        unpack(steps.inputs("fig_search", search="tables/search.parquet")),
    output:
        png=steps.figure("figures/search.png"),
        pdf=steps.result("figures/search.pdf"),
        receipt=steps.result("cache/receipts/search.parquet"),
    params:
        settings=steps.settings("fig_search"),
    log:
        **steps.logs("logs/fig_search"),
    resources:
        mem_mb=steps.memory(2000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)
