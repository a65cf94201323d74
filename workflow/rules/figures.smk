"""Tables in, pictures out."""

from visual_depth.figures.inputs import FIGURE_OF, TABLES


def figure_files(name):
    return [at(f"figures/{name}.png"), at(f"figures/{name}.pdf")]


def figure_tables(name):
    # The frontier is drawn without adapters where none are trained.
    optional = {"recovery"} if name == "frontier" else set()
    return lambda _: [table(each) for each in TABLES[name] if each not in optional or each in study.stages]


def figure_slice(name):
    return lambda _: {"name": name}


for figure in TABLES:

    rule:
        name:
            f"fig_{figure}"
        localrule: True
        input:
            figure_tables(figure),
        output:
            report(figure_files(figure)[0], category="Figures", labels={"figure": figure}),
            figure_files(figure)[1],
        params:
            settings=sliced("figure", figure_slice(figure)),
        log:
            at(f"logs/figures/{figure}.log"),
        benchmark:
            at(f"logs/figures/{figure}.tsv")
        threads: 1
        resources:
            **cpu_job(2000),
        shell:
            command("figure")
