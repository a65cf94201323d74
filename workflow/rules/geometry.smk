"""Activations, and their geometry."""

STATES = at(layout.ACTIVATIONS["states"])


rule activations:
    input:
        inputs_for(layout.ACTIVATIONS),
    output:
        states=STATES if study.config.geometry.keep_activations else temp(STATES),
    params:
        job=arguments_for(layout.ACTIVATIONS),
    log:
        at("logs/activations/{model}/{dataset}/{shard}.log"),
    benchmark:
        at("logs/activations/{model}/{dataset}/{shard}.tsv")
    threads: model_threads()
    resources:
        **model_job(layout.ACTIVATIONS),
    shell:
        MODEL_COMMAND


rule geometry:
    input:
        inputs_for(layout.MEASUREMENTS),
    output:
        **files(layout.MEASUREMENTS),
    params:
        job=arguments_for(layout.MEASUREMENTS),
    log:
        at("logs/geometry/{model}/{dataset}/{shard}.log"),
    benchmark:
        at("logs/geometry/{model}/{dataset}/{shard}.tsv")
    priority: 1  # Before more activations are written, so that unkept ones never pile up.
    threads: model_threads()
    resources:
        **cpu_job(minutes=120),
    shell:
        COMMAND
