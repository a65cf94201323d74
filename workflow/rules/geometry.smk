"""These rules extract the activations and measure where image and text tokens stabilise (the paper's Figure 2)."""

as_configured = str if steps.config.geometry.keep_activations else temp
# A rule of your own with the wildcards `model` and `dataset` can take this as its input.
activation_shards = steps.activation_shards


rule activations:
    """Stores every hidden state of the prompts of a shard of the samples."""
    input:
        unpack(
            steps.inputs(
                "activations",
                model="models/{model}.parquet",
                samples="samples/{dataset}/evaluation.parquet",
            )
        ),
    output:
        states=as_configured(steps.result("activations/{model}/{dataset}/{shard}.parquet")),
    params:
        settings=steps.settings("activations"),
    log:
        **steps.logs("logs/activations/{model}/{dataset}/{shard}"),
    threads: steps.threads("activations")
    resources:
        **steps.resources_of_model("activations", minutes=60),
    run:
        steps.make(output, threads, resources, log)


rule geometry:
    """Measures the entropy, effective rank, intrinsic dimension and curvature of a shard of activations."""
    input:
        unpack(steps.inputs("geometry", states="activations/{model}/{dataset}/{shard}.parquet")),
    output:
        measurements=steps.result("measurements/{model}/{dataset}/{shard}.parquet"),
    params:
        settings=steps.settings("geometry"),
    log:
        **steps.logs("logs/geometry/{model}/{dataset}/{shard}"),
    priority: 1  # It comes before more activations are written, so that temporary ones never pile up.
    threads: steps.threads("geometry")
    resources:
        mem_mb=steps.memory(4000),
        runtime=120,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule tables_geometry:
    """Summarises the geometry by layer, and finds the layer from which each metric is stable."""
    input:
        unpack(steps.inputs("tables_geometry", measurements="measurements/*/*/*.parquet")),
    output:
        geometry=steps.result("tables/geometry.parquet"),
        geometry_samples=steps.result("tables/geometry_samples.parquet"),
        stabilisation=steps.result("tables/stabilisation.parquet"),
    params:
        settings=steps.settings("tables_geometry"),
    log:
        **steps.logs("logs/tables_geometry"),
    resources:
        mem_mb=steps.memory(8000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule fig_geometry:
    """Draws the geometry of image and text tokens against depth."""
    localrule: True
    input:
        unpack(
            steps.inputs(
                "fig_geometry",
                geometry="tables/geometry.parquet",
                stabilisation="tables/stabilisation.parquet",
            )
        ),
    output:
        png=steps.figure("figures/geometry.png"),
        pdf=steps.result("figures/geometry.pdf"),
        more_png=steps.figure("figures/geometry_more.png"),
        more_pdf=steps.result("figures/geometry_more.pdf"),
        receipt=steps.result("cache/receipts/geometry.parquet"),
    params:
        settings=steps.settings("fig_geometry"),
    log:
        **steps.logs("logs/fig_geometry"),
    resources:
        mem_mb=steps.memory(2000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)
