"""Models and samples: the only rules that read anything outside the results folder."""


rule model:
    localrule: True
    input:
        inputs_for(layout.MODEL),
    output:
        **files(layout.MODEL),
    params:
        job=arguments_for(layout.MODEL),
    log:
        at("logs/model/{model}.log"),
    benchmark:
        at("logs/model/{model}.tsv")
    threads: 1
    resources:
        **cpu_job(1000),
    shell:
        COMMAND


rule samples:
    input:
        inputs_for(layout.SAMPLES),
    output:
        **files(layout.SAMPLES),
    params:
        job=arguments_for(layout.SAMPLES),
    log:
        at("logs/samples/{dataset}/{split}.log"),
    benchmark:
        at("logs/samples/{dataset}/{split}.tsv")
    threads: 1
    resources:
        **cpu_job(),
    shell:
        COMMAND
