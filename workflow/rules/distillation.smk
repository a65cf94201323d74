"""One adapter per model, dataset and setting, such as a cut."""


rule distil:
    input:
        inputs_for(layout.ADAPTER),
    output:
        **files(layout.ADAPTER),
    params:
        job=arguments_for(layout.ADAPTER),
    log:
        at("logs/distil/{model}/{dataset}/{adapter}.log"),
    benchmark:
        at("logs/distil/{model}/{dataset}/{adapter}.tsv")
    threads: model_threads()
    resources:
        **model_job(layout.ADAPTER),
    shell:
        MODEL_COMMAND
