"""Activations, and their geometry."""

ACTIVATIONS = at("activations/{model}/{dataset}/{shard}.parquet")


rule activations:
    input:
        at("models/{model}.parquet"),
        at("samples/{dataset}/evaluation.parquet"),
    output:
        ACTIVATIONS if study.config.geometry.keep_activations else temp(ACTIVATIONS),
    params:
        settings=sliced("activations", lambda w: settings.for_shard(study, pair_of(w), "geometry", int(w.shard))),
    log:
        at("logs/activations/{model}/{dataset}/{shard}.log"),
    benchmark:
        at("logs/activations/{model}/{dataset}/{shard}.tsv")
    threads: model_threads()
    resources:
        **model_job("activations"),
    shell:
        model_command("activations")


rule geometry:
    input:
        ACTIVATIONS,
    output:
        at("measurements/{model}/{dataset}/{shard}.parquet"),
    params:
        settings=sliced("geometry", lambda w: settings.for_measuring(study, pair_of(w))),
    log:
        at("logs/geometry/{model}/{dataset}/{shard}.log"),
    benchmark:
        at("logs/geometry/{model}/{dataset}/{shard}.tsv")
    priority: 1  # Before more activations are written, so that unkept ones never pile up.
    threads: model_threads()
    resources:
        **cpu_job(minutes=120),
    shell:
        command("geometry")
