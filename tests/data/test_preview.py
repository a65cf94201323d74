"""What a user is shown before a run, and the prompts of their own."""

import json
import random
import subprocess
import sys

import pytest
import yaml
from pydantic import ValidationError

from data.sample_files import entry, png, refusal, write, write_parquet
from visual_depth.cli import main
from visual_depth.data.sources import survey
from visual_depth.study import study as surveys

CHOICE = "image,prompt,A,B,answer,source\nx.png,Is {options} \x1b a pet?,cat,dog,B,web"


@pytest.fixture
def preview(capsys):
    def run(content, name="t.csv", **keys):
        write("x.png", png(0))
        write(name, content)
        write("my.yaml", yaml.safe_dump({"datasets": [{"name": "pets", "format": "table", "source": name, **keys}]}))
        assert main(["preview", "--config", "my.yaml"]) == 0
        return capsys.readouterr().out

    return run


def test_the_preview_tells_how_a_table_was_read_and_what_the_model_gets(preview):
    shown = preview(CHOICE, template='Q: {question}\n{options}\nReply as {"letter": ...}', system="Be brief.")
    assert "Dataset 'pets': task choice, 1 evaluation and 0 training samples." in shown
    assert "Columns used: image; question from prompt; choices from a, b; answer." in shown
    assert "Columns ignored: source." in shown
    prompt = [line.removeprefix("      | ") for line in shown.splitlines() if "|" in line][:5]
    assert prompt == ["Be brief.", r"Q: Is {options} \x1b a pet?", "A. cat", "B. dog", 'Reply as {"letter": ...}']
    assert "images: 8 x 6" in shown and "truth: 'B'" in shown


def test_a_chats_system_prompt_counts_unless_the_config_has_one(preview):
    turns = [("system", "You are a vet."), ("user", "Why?"), ("assistant", "Because " * 9)]
    content = json.dumps([{"image": "x.png", "messages": [{"role": role, "content": text} for role, text in turns]}])
    assert "| You are a vet." in (shown := preview(content, "t.json"))
    assert "task open" in shown
    assert "| You are a vet." not in (shown := preview(content, "t.json", system="", task="open"))
    assert "prompt (open):\n      | Why?\n    truth" in shown


def test_the_preview_loads_no_model_library():
    code = "import sys; from visual_depth.cli import main; main(['preview']); sys.exit('torch' in sys.modules)"
    assert "Describe the image" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_template_must_show_what_the_task_needs():
    write("x.png", png(0))
    source = write("t.csv", CHOICE)
    assert "lacks {options}" in refusal(entry("table", source, template="{question}"))
    assert "has {options}" in refusal(entry("table", source, template="{question} {options}", task="short"))
    for keys in ({"template": "{qestion}"}, {"template": "{question}", "prompt": "Be brief."}):
        with pytest.raises(ValidationError, match="`template`"):
            entry("table", source, **keys)


def test_a_large_table_is_read_again_only_when_it_or_its_entry_changes(monkeypatch, tmp_path):
    def save(rows, image=lambda number: png(number) + random.Random(number).randbytes(1000)):
        write_parquet("t.parquet", [{"image": image(number), "prompt": "?"} for number in range(rows)])

    reads = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(surveys, "LARGE_BYTES", 100)
    monkeypatch.setattr(surveys, "survey", lambda *given: reads.append(1) or survey(*given))
    dataset = entry("table", "t.parquet")
    save(3)
    assert [surveys.remembered_survey(dataset, 0) for _ in range(3)] == [survey(dataset, 0)] * 3
    assert len(reads) == 1
    assert surveys.remembered_survey(entry("table", "t.parquet", limit=2), 0).evaluation == 2
    save(4)
    assert surveys.remembered_survey(dataset, 0).evaluation == 4

    named = write("x.png", png(0))
    save(2, lambda _: "x.png")
    surveys.remembered_survey(dataset, 0)
    named.unlink()
    assert "is missing" in refusal(dataset, surveys.remembered_survey)
