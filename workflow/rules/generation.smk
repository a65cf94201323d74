"""Text from the variants of a model, and its scores. They are separate rules, so a new metric runs no model."""

# Each rule, and the stage that it generates for.
GENERATING_RULES = {
    "truncation": "truncation",
    "substitution": "substitution",
    "reasoning": "reasoning",
    "recovery": "recovery",
    "decoding": "decoding",
    "pruning": "cost",
    "teacher": "teacher",
}
# The stages whose token counts can give a pair's cost, the preferred one first.
COSTED_STAGES = ("cost", "truncation", "recovery")


def adapters(stage):
    if stage not in ("recovery", "decoding"):
        return []
    return lambda w: [
        at(f"adapters/{w.model}/{w.dataset}/cut-{cut}/{file}")
        for cut in study.adapter_cuts(w.model, stage)
        for file in ADAPTER_FILES
    ]


def shard_slice(stage):
    return lambda w: settings.for_shard(study, pair_of(w), stage, int(w.shard))


def with_token_counts(wildcards):
    """The generations that a pair's cost is counted from."""
    pair = pair_of(wildcards)
    stage = next(stage for stage in COSTED_STAGES if study.takes_part(pair, stage))
    return shards(f"generations/{stage}", pair, stage)


for module, generating in GENERATING_RULES.items():
    split = "training" if generating == "teacher" else "evaluation"

    rule:
        name:
            module
        input:
            at("models/{model}.parquet"),
            at(f"samples/{{dataset}}/{split}.parquet"),
            adapters(generating),
        output:
            at(f"generations/{generating}/{{model}}/{{dataset}}/{{shard}}.parquet"),
        params:
            settings=sliced(module, shard_slice(generating)),
        log:
            at(f"logs/{module}/{{model}}/{{dataset}}/{{shard}}.log"),
        benchmark:
            at(f"logs/{module}/{{model}}/{{dataset}}/{{shard}}.tsv")
        threads: model_threads()
        resources:
            **model_job(module),
        shell:
            model_command("{rule}")  # Snakemake reads this line when the job runs, long after the loop.


def benchmark_rows(wildcards):
    is_benchmark = study.datasets[wildcards.dataset].entry.format == "lmms-eval"
    return [at(f"samples/{wildcards.dataset}/evaluation.parquet")] if is_benchmark else []


rule score:
    input:
        lambda w: shards(f"generations/{w.stage}", pair_of(w), w.stage),
        benchmark_rows,
    output:
        at("scores/{stage}/{model}/{dataset}.parquet"),
    params:
        settings=sliced("score", lambda _: settings.for_scoring(study)),
    log:
        at("logs/score/{stage}/{model}/{dataset}.log"),
    benchmark:
        at("logs/score/{stage}/{model}/{dataset}.tsv")
    threads: model_threads()
    resources:
        **cpu_job(minutes=240),
    shell:
        command("score")


rule cost:
    input:
        at("models/{model}.parquet"),
        at("samples/{dataset}/evaluation.parquet"),
        with_token_counts,
    output:
        at("costs/{model}/{dataset}.parquet"),
    params:
        settings=sliced("cost", lambda w: settings.for_cost(study, pair_of(w))),
    log:
        at("logs/cost/{model}/{dataset}.log"),
    benchmark:
        at("logs/cost/{model}/{dataset}.tsv")
    threads: model_threads(alone=True)
    resources:
        **model_job("cost"),
    shell:
        model_command("cost")
