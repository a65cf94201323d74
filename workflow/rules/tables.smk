"""Each stage's tables, over all its models and datasets."""

for tabled in ("geometry", *VARIANT_KEYS):

    rule:
        name:
            f"tables_{tabled}"
        input:
            inputs_for(layout.stage_tables(tabled)),
        output:
            **files(layout.stage_tables(tabled)),
        params:
            job=arguments_for(layout.stage_tables(tabled)),
        log:
            at(f"logs/tables/{tabled}.log"),
        benchmark:
            at(f"logs/tables/{tabled}.tsv")
        threads: 1
        resources:
            **cpu_job(8000),
        shell:
            COMMAND


rule table_of_costs:
    localrule: True
    input:
        inputs_for(layout.table("cost")),
    output:
        **files(layout.table("cost")),
    params:
        job=arguments_for(layout.table("cost")),
    log:
        at("logs/tables/costs.log"),
    benchmark:
        at("logs/tables/costs.tsv")
    threads: 1
    resources:
        **cpu_job(1000),
    shell:
        COMMAND


rule table_of_controls:
    localrule: True
    input:
        inputs_for(layout.table("controls")),
    output:
        **files(layout.table("controls")),
    params:
        job=arguments_for(layout.table("controls")),
    log:
        at("logs/tables/controls.log"),
    benchmark:
        at("logs/tables/controls.tsv")
    threads: 1
    resources:
        **cpu_job(1000),
    shell:
        COMMAND
