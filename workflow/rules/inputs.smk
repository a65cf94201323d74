"""These rules fix the models and the samples that every experiment reads."""


rule model:
    """Downloads a model and pins its revision, or notes what its server serves."""
    localrule: True
    input:
        unpack(steps.inputs("model")),
    output:
        card=steps.result("models/{model}.parquet"),
    params:
        settings=steps.settings("model"),
    log:
        **steps.logs("logs/model/{model}"),
    resources:
        mem_mb=steps.memory(1000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)


rule samples:
    """Draws a dataset's evaluation or training samples, and stores them with their images."""
    input:
        unpack(steps.inputs("samples")),
    output:
        samples=steps.result("samples/{dataset}/{split}.parquet"),
    params:
        settings=steps.settings("samples"),
    log:
        **steps.logs("logs/samples/{dataset}/{split}"),
    resources:
        mem_mb=steps.memory(4000),
        runtime=60,
        gpu=0,
    run:
        steps.make(output, threads, resources, log)
