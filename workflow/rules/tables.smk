"""Each stage's tables, over all its models and datasets."""

DERIVED_TABLES = {"substitution": ["substitution_gaps"], "decoding": ["stability"]}


def stage_tables(stage):
    if stage == "geometry":
        return [table(name) for name in ("geometry", "geometry_samples", "stabilisation")]
    summary = "frontier" if stage == "cost" else stage
    return [table(name) for name in (summary, f"{stage}_samples", f"controls/{stage}", *DERIVED_TABLES.get(stage, []))]


def stage_results(stage):
    if stage == "geometry":
        return lambda _: [shard for pair in taking_part(stage) for shard in shards("measurements", pair, stage)]
    return lambda _: [at(f"scores/{stage}/{model}/{dataset}.parquet") for model, dataset in taking_part(stage)]


def tables_slice(stage=None):
    return lambda _: settings.for_tables(study, stage)


for tabled in ("geometry", *VARIANT_KEYS):

    rule:
        name:
            f"tables_{tabled}"
        input:
            stage_results(tabled),
        output:
            stage_tables(tabled),
        params:
            settings=sliced("tables", tables_slice(tabled)),
        log:
            at(f"logs/tables/{tabled}.log"),
        benchmark:
            at(f"logs/tables/{tabled}.tsv")
        threads: 1
        resources:
            **cpu_job(8000),
        shell:
            command("tables")


rule table_of_costs:
    localrule: True
    input:
        lambda _: [at(f"costs/{model}/{dataset}.parquet") for model, dataset in taking_part("cost")],
    output:
        table("cost"),
    params:
        settings=sliced("tables", tables_slice()),
    log:
        at("logs/tables/costs.log"),
    benchmark:
        at("logs/tables/costs.tsv")
    threads: 1
    resources:
        **cpu_job(1000),
    shell:
        command("tables")


rule table_of_controls:
    localrule: True
    input:
        lambda _: [table(f"controls/{stage}") for stage in study.stages if stage != "geometry"],
    output:
        table("controls"),
    params:
        settings=sliced("tables", tables_slice()),
    log:
        at("logs/tables/controls.log"),
    benchmark:
        at("logs/tables/controls.tsv")
    threads: 1
    resources:
        **cpu_job(1000),
    shell:
        command("tables")
