"""Writes a folder that runs one setting: on a server, in plain transformers, or with `load_cut`."""

import shlex
import shutil
from pathlib import Path

from visual_depth.errors import InputError
from visual_depth.export.card import files, verdict
from visual_depth.export.choice import Results, a_cut, best_setting, named_setting, record_of
from visual_depth.files import atomic
from visual_depth.store.identity import write_record


def export(
    results: Path,
    folder: Path,
    model: str | None,
    dataset: str | None,
    cut: int | None,
    best: bool,
    setting: str | None,
    no_adapter: bool,
) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty: name a new folder")
    if no_adapter and (best or setting is not None):
        raise InputError("--no-adapter is for a cut. A setting has an adapter only if its label ends in +adapter")
    study = Results(results, model, dataset)
    if not (best or no_adapter or setting is not None or cut is not None) and (raced := study.with_an_answer()):
        study, best = Results(results, study.model, raced[0] if len(raced) == 1 else dataset), True
    if setting is not None:
        choice = named_setting(study, setting)
    else:
        choice = best_setting(study) if best else a_cut(study, cut, with_adapter=not no_adapter)
    record, engine = record_of(study, choice), None
    with atomic(folder.resolve()) as draft:
        draft.mkdir()
        if choice.setting.adapter:
            for file in (results / study.adapter_of(choice.setting)).glob("adapter_*"):
                shutil.copy(file, draft)
        elif not record.get("cut") and "endpoint" not in record:
            from visual_depth.export.any_engine import write_processor  # Only this needs transformers.

            engine = write_processor(draft, record, study.layers)
        write_record(draft, **record)
        for name, text in files(study, choice, record, folder, engine).items():
            (draft / name).write_text(text, "utf-8")
    standing = "confirmed" if verdict(study, choice) else "not the study's confirmed answer"
    print(f"Wrote {folder}: '{study.model}' with {choice.label}, which is {standing}.")
    print(f"{folder / 'README.md'} says what it changes and what was measured, and {folder / 'run.py'} runs it.")
    print(f"Next, where it will run: {shlex.join(['visual-depth', 'verify', str(folder), '--data'])} FILE")
