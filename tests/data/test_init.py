"""The config that `init` writes for a model and data, and the schema that describes any config."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest

from data.sample_files import png, write
from visual_depth.cli import main
from visual_depth.commands.init import recognised
from visual_depth.config.files import BUNDLE, DEMO, load_config, read_yaml
from visual_depth.paper.stages import stages_of
from visual_depth.study.study import Study

TABLE = "image,question,answer\nx.png,Why?,so"


@pytest.fixture
def init(tiny_folder):
    return lambda data, model=None: main(["init", "--model", model or str(tiny_folder("llava")), "--data", data])


@pytest.mark.parametrize("folder", ["questions", "Q&A: #1 {new} 'é'", "no", "2024", "---"])
def test_nine_lines_ask_for_a_search_alone(init, folder, tiny_folder, capsys):
    write(f"{folder}/x.png", png(0))
    write(f"{folder}/t.csv", TABLE)
    assert init(f"./{folder}", f"./{shutil.copytree(tiny_folder('llava'), f'{folder} model')}") == 0
    assert "task short, 1 evaluation" in capsys.readouterr().out
    assert len(Path("config.yaml").read_text("utf-8").splitlines()) == 9
    config = load_config(Path("config.yaml"))
    assert [stage.name for stage in stages_of(Study(config))] == ["methods"]
    assert Path(config.datasets[0].source) == Path(folder, "t.csv")


@pytest.mark.parametrize(
    ("files", "data", "format"),
    [
        (["d/x.png", "d/notes.txt", "d/.hidden.json"], "d", "folder"),
        (["d/x.png", "d/metadata.jsonl", "d/~$open.xlsx"], "d", "table"),
        (["d/test/test_human.json", "d/test/test_augmented.json"], "d", "chartqa"),
        (["d/text/Flickr8k.token.txt"], "d", "flickr8k"),
        (["d/Jigsaw/val-0.parquet"], "d", "blink"),
        ([], "POPE", "lmms-eval"),
        ([], "HuggingFaceM4/ChartQA", "chartqa"),
        (["pope/x.png"], "pope", "folder"),
    ],
)
def test_the_format_is_recognised(files, data, format):
    for file in files:
        write(file, "")
    assert recognised(data)["format"] == format


def test_captions_get_room_to_end(init):
    for n in range(50):
        write(f"{n}.png", png(n))
    write("t.csv", "\n".join(["image,split", *(f"{n}.png,{'train' if n else 'test'}" for n in range(50))]))
    assert init("t.csv") == 0
    assert Study(load_config(Path("config.yaml"))).datasets["t"].max_new_tokens == 128


def test_nothing_is_written_for_a_wrong_path_or_a_choice_of_tables(init, capsys):
    write("d/a.csv", TABLE)
    write("d/b.csv", TABLE)
    for given, cause in [(["gone.csv"], "does not exist"), (["d"], "a.csv, b.csv"), (["d/a.csv", "d"], "config.json")]:
        assert init(*given) == 1 and cause in capsys.readouterr().err
    assert main(["init", "--data", "d/a.csv"]) == 1
    assert not Path("config.yaml").exists()


def test_a_table_that_needs_its_columns_named_leaves_a_config_to_name_them_in(init, capsys):
    write("x.png", png(0))
    write("t.csv", "image,Frage\nx.png,Warum denn?")
    assert init("t.csv") == 1
    assert "columns: {question: frage}" in capsys.readouterr().err and Path("config.yaml").exists()


def test_the_schema_takes_our_configs_and_finds_a_misspelt_key(init, capsys):
    write("x.png", png(0))
    init(str(write("t.csv", TABLE)))
    capsys.readouterr()
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    for file in [Path("config.yaml"), DEMO, *BUNDLE.glob("workflow/configs/*.yaml")]:
        jsonschema.validate(read_yaml(file), schema)
    table = {"name": "t", "format": "table", "columns": {"question": "Frage", "id": None}}
    jsonschema.validate({"methods": ["Cut", {"use": "FastV"}], "datasets": [table]}, schema)
    for wrong in ({"recovery": {"cut": [2]}}, {"datasets": [table | {"format": "csv"}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema)
