"""One adapter per model, dataset and cut."""

ADAPTER_FILES = ("loss.parquet", "adapter_model.safetensors", "adapter_config.json", "visual_depth.json")


rule distil:
    input:
        at("models/{model}.parquet"),
        at("samples/{dataset}/training.parquet"),
        lambda w: shards("generations/teacher", pair_of(w), "teacher"),
    output:
        multiext(at("adapters/{model}/{dataset}/cut-{cut}/"), *ADAPTER_FILES),
    params:
        settings=sliced("distil", lambda w: settings.for_adapter(study, pair_of(w), int(w.cut))),
    log:
        at("logs/distil/{model}/{dataset}/cut-{cut}.log"),
    benchmark:
        at("logs/distil/{model}/{dataset}/cut-{cut}.tsv")
    threads: model_threads()
    resources:
        **model_job("distil"),
    shell:
        model_command("distil")
