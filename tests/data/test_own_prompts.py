"""A system prompt and a template reach the study, the training of its adapters and its export alike."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest

from data.sample_files import write
from in_process import make
from tiny_models import picture
from visual_depth import InputError, load_cut, load_model
from visual_depth.backends.engine.chat import Chat
from visual_depth.cli import main
from visual_depth.requests import Turn

OWN = {"system": "You are a vet.", "template": "Q: {question} {options} Be brief."}


def test_the_study_its_training_and_its_export_word_a_sample_alike(tiny_folder):
    for n in range(4):
        picture(n).save(f"{n}.png")
    rows = [f"{n},{n}.png,Which is {n}?,cat|dog|hen,B,{'train' if n > 1 else 'test'}" for n in range(4)]
    write("t.csv", "\n".join(["id,image,question,choices,answer,split", *rows]))
    config = {
        "models": [{"name": "tiny", "source": str(tiny_folder("llava"))}],
        "datasets": [{"name": "pets", "format": "table", "source": "t.csv", "max_new_tokens": 3, **OWN}],
        "recovery": {"cuts": [2], "rank": 2, "batch_size": 1, "epochs": 1},
    }
    seen, text_of = {}, Chat.text

    def watched(chat, turn):
        if turn.images and "Which is" in turn.text:  # The engine's own checks ask other things.
            seen.setdefault(step, set()).add(text_of(chat, turn))
        return text_of(chat, turn)

    with patch.object(Chat, "text", watched):
        for step in ("generations/teacher/tiny/pets/0", "adapters/tiny/pets/cut-2/loss", "tables/recovery"):
            make(config, f"{step}.parquet")
        assert main(["export", "results", "out", "--cut", "2"]) == 0
        model, step = load_cut("out"), "export"
        answers = model.answer_batch([([picture(n)], f"Which is {n}?", ["cat", "dog", "hen"]) for n in range(2)])

    taught, trained, studied, exported = seen.values()
    assert len(taught) == len(exported) == 2
    assert taught <= trained and exported <= studied
    for text in taught | exported:
        assert "You are a vet." in text and "A. cat\nB. dog\nC. hen Be brief." in text
    stored = pl.read_parquet("results/tables/recovery_samples.parquet").filter(cut=2, adapted=True, form="letter")
    assert answers == stored.sort("sample")["text"].to_list()
    assert json.loads(Path("out/visual_depth.json").read_text())["asking"].items() >= OWN.items()
    with pytest.raises(InputError, match="needs a question"):
        model.answer([picture(0)])


def test_a_system_prompt_that_the_model_would_not_see_is_refused(tiny_folder):
    folder = shutil.copytree(tiny_folder("llava"), "deaf")
    write("deaf/chat_template.jinja", "{{ messages[-1].content[-1].text }}")
    with pytest.raises(InputError, match="drops a system prompt"):
        load_model(f"./{folder}").chat(Turn((), "Why?", system="You are a vet."))
