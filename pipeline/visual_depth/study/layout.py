"""Where each rule's outputs go under the results folder, by name. The first of them stands for the job."""

from visual_depth.store.identity import RECORD

Outputs = dict[str, str]

MODEL = {"card": "models/{model}.parquet"}
SAMPLES = {"samples": "samples/{dataset}/{split}.parquet"}
ACTIVATIONS = {"states": "activations/{model}/{dataset}/{shard}.parquet"}
MEASUREMENTS = {"measurements": "measurements/{model}/{dataset}/{shard}.parquet"}
ADAPTER = {
    name: "adapters/{model}/{dataset}/{adapter}/" + file
    for name, file in {
        "loss": "loss.parquet",
        "weights": "adapter_model.safetensors",
        "config": "adapter_config.json",
        "record": RECORD,
    }.items()
}
SCORES = {"scores": "scores/{stage}/{model}/{dataset}.parquet"}
CUT_COSTS = {"costs": "costs/{model}/{dataset}.parquet"}
METHOD_COSTS = {"costs": "costs/methods/{model}/{dataset}.parquet"}
SEARCH = {"shard": "generations/search/{model}/{dataset}/0.parquet"} | {
    name: f"searches/{{model}}/{{dataset}}/{name}.parquet" for name in ("rounds", "costs", "answers")
}
# What a served model's `budget` has paid for.
SPENT = "ledgers/{model}/spent.json"
REPORT = {"page": "report.html", "receipt": "cache/receipts/report.parquet"}


def generations(stage: str) -> Outputs:
    return {"shard": f"generations/{stage}/{{model}}/{{dataset}}/{{shard}}.parquet"}


def tables(*names: str) -> Outputs:
    return {key_of_table(name): table_path(name) for name in names}


def key_of_table(name: str) -> str:
    """Returns a table's key among a rule's named inputs or outputs."""
    return name.replace("/", "_of_")


def table_path(name: str) -> str:
    return f"tables/{name}.parquet"


def figure(name: str, has_more: bool = False) -> Outputs:
    """Returns a figure's files. If it `has_more` panels than the paper's, they have files of their own."""
    more = {f"more_{suffix}": f"figures/{name}_more.{suffix}" for suffix in ("png", "pdf") if has_more}
    return {
        "png": f"figures/{name}.png",
        "pdf": f"figures/{name}.pdf",
        **more,
        "receipt": f"cache/receipts/{name}.parquet",
    }


def path(outputs: Outputs, **wildcards: object) -> str:
    return next(iter(outputs.values())).format(**wildcards)
