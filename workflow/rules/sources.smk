"""Models and samples: the only rules that read anything outside the results folder."""


rule model:
    localrule: True
    output:
        at("models/{model}.parquet"),
    params:
        settings=sliced("model", lambda w: settings.for_model(study, w.model)),
    log:
        at("logs/model/{model}.log"),
    benchmark:
        at("logs/model/{model}.tsv")
    threads: 1
    resources:
        **cpu_job(1000),
    shell:
        command("model")


rule samples:
    output:
        at("samples/{dataset}/{split}.parquet"),
    params:
        settings=sliced("samples", lambda w: settings.for_samples(study, w.dataset, w.split)),
    log:
        at("logs/samples/{dataset}/{split}.log"),
    benchmark:
        at("logs/samples/{dataset}/{split}.tsv")
    threads: 1
    resources:
        **cpu_job(),
    shell:
        command("samples")
