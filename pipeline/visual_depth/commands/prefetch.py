"""Downloads all that a study's jobs will ask the Hub for."""

from pathlib import Path

from visual_depth.config.files import load_config
from visual_depth.data.sources import prefetch
from visual_depth.families.checkpoint import fetch
from visual_depth.study.study import Study
from visual_depth.workflow.preflight import check_config


def main(config: Path | None) -> None:
    study = Study(load_config(config))
    check_config(study)
    for model in study.models.values():
        model.check_against_checkpoint()
    for name, model in study.models.items():
        print(f"model {name}: {fetch(model.entry.source, model.entry.revision)}")
    print(f"embedder: {fetch(study.config.scoring.embedder, None)}")
    for name, dataset in study.datasets.items():
        prefetch(dataset.entry)
        print(f"dataset {name}: ready")
    print("Jobs can now run with HF_HUB_OFFLINE=1.")
