"""Tables in, pictures out."""

from visual_depth.figures.inputs import TABLES

for figure in TABLES:
    drawn = files(layout.figure(figure))

    rule:
        name:
            f"fig_{figure}"
        localrule: True
        input:
            inputs_for(layout.figure(figure)),
        output:
            png=report(drawn["png"], category="Figures", labels={"figure": figure}),
            pdf=drawn["pdf"],
            receipt=drawn["receipt"],
        params:
            job=arguments_for(layout.figure(figure)),
        log:
            at(f"logs/figures/{figure}.log"),
        benchmark:
            at(f"logs/figures/{figure}.tsv")
        threads: 1
        resources:
            **cpu_job(2000),
        shell:
            COMMAND
