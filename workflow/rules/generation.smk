"""Text from the variants of a model, and its scores. They are separate rules, so a new metric runs no model."""

from visual_depth.spec.jobs import GENERATING_RULES

for generating, rule_name in GENERATING_RULES.items():

    rule:
        name:
            rule_name
        input:
            inputs_for(layout.generations(generating)),
        output:
            **files(layout.generations(generating)),
        params:
            job=arguments_for(layout.generations(generating)),
        log:
            at(f"logs/{rule_name}/{{model}}/{{dataset}}/{{shard}}.log"),
        benchmark:
            at(f"logs/{rule_name}/{{model}}/{{dataset}}/{{shard}}.tsv")
        threads: model_threads()
        resources:
            **model_job(layout.generations(generating)),
        shell:
            MODEL_COMMAND


rule score:
    input:
        inputs_for(layout.SCORES),
    output:
        **files(layout.SCORES),
    params:
        job=arguments_for(layout.SCORES),
    log:
        at("logs/score/{stage}/{model}/{dataset}.log"),
    benchmark:
        at("logs/score/{stage}/{model}/{dataset}.tsv")
    threads: model_threads()
    resources:
        **cpu_job(minutes=240),
    shell:
        COMMAND


rule cost:
    input:
        inputs_for(layout.COSTS),
    output:
        **files(layout.COSTS),
    params:
        job=arguments_for(layout.COSTS),
    log:
        at("logs/cost/{model}/{dataset}.log"),
    benchmark:
        at("logs/cost/{model}/{dataset}.tsv")
    threads: model_threads(alone=True)
    resources:
        **model_job(layout.COSTS),
    shell:
        MODEL_COMMAND


rule method_costs:
    input:
        inputs_for(layout.METHOD_COSTS),
    output:
        **files(layout.METHOD_COSTS),
    params:
        job=arguments_for(layout.METHOD_COSTS),
    log:
        at("logs/method_costs/{model}/{dataset}.log"),
    benchmark:
        at("logs/method_costs/{model}/{dataset}.tsv")
    threads: model_threads(alone=True)
    resources:
        **model_job(layout.METHOD_COSTS),
    shell:
        MODEL_COMMAND
