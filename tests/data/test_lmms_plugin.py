"""An export as a model of lmms-eval."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from skimage import data

from data.sample_files import write
from oracle import Oracle
from tiny_models import picture
from visual_depth import Cut, InputError
from visual_depth.requests import Turn
from visual_depth.store.identity import write_record

pytestmark = pytest.mark.skipif(not find_spec("lmms_eval"), reason="needs the extra `lmms-eval`")

SMOLVLM, OPTIONS = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
QUESTIONS = {"chelsea": "What animal is this?", "coffee": "Describe the image."}
TASK = """
task: photos
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: generate_until
doc_to_visual: !function photos.pictures
doc_to_text: question
doc_to_target: answer
generation_kwargs: {max_new_tokens: 8}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""


def test_lmms_evals_command_gets_the_stock_replies_from_an_uncut_export(tmp_path):
    images = {name: Image.fromarray(getattr(data, name)()) for name in QUESTIONS}
    for name, image in images.items():
        image.save(f"{name}.png")
    rows = [{"file": f"{name}.png", "question": question, "answer": "Cat."} for name, question in QUESTIONS.items()]
    write("questions.jsonl", "\n".join(map(json.dumps, rows)))
    write("task/photos.yaml", TASK)
    write("task/photos.py", "from PIL import Image\ndef pictures(doc): return [Image.open(doc['file'])]")
    write_record(tmp_path, source=SMOLVLM, dtype="float32", processor=OPTIONS, cut=30)

    command = [sys.executable, "-m", "lmms_eval", "--model", "visual_depth", "--model_args", f"export={tmp_path}"]
    command += ["--tasks", "photos", "--include_path", "task", "--batch_size", "2"]
    offline = {"HF_DATASETS_OFFLINE": "1", "LMMS_EVAL_DATASETS_CACHE": str(tmp_path / "cache")}
    subprocess.run([*command, "--log_samples", "--output_path", "logs"], check=True, env=os.environ | offline)

    (log,) = Path("logs").rglob("*photos.jsonl")
    oracle = Oracle.load(SMOLVLM, **OPTIONS)
    stock = [oracle.generate(oracle.inputs([images[name]], question)) for name, question in QUESTIONS.items()]
    replies = [json.loads(line)["filtered_resps"] for line in log.read_text().splitlines()]
    assert replies == [oracle.processor.decode(tokens).strip() for tokens in stock]


def test_the_cut_and_a_tasks_options_are_followed(tiny_folder, tmp_path):
    from visual_depth.lmms_plugin.model import Exported

    write_record(tmp_path, source=str(tiny_folder("llava")), cut=1)
    model, oracle = Exported(str(tmp_path)), Oracle.load(tiny_folder("llava"))
    model.task_dict = {"t": {"test": [[picture(1)], ["film.mp4"]]}}

    def ours(doc=0, **options):
        request = ("<image> What is it?", {"max_new_tokens": 6, **options}, list, doc, "t", "test")
        return model.generate_until([SimpleNamespace(args=request)])[0]

    def stock(cut, **options):
        tokens = oracle.generate(oracle.inputs([picture(1)], "What is it?"), cut, 6, **options)
        return oracle.processor.decode(tokens, skip_special_tokens=True).strip()

    assert (whole := ours(temperature=0, until=["\n\n"])) == stock(Cut(1)) != stock(None)
    assert ours(until=whole[-2:]) == whole[: whole.index(whole[-2:])]
    assert ours(temperature=5.0) != whole == ours(temperature=5.0, do_sample=False)
    with pytest.raises(InputError, match="document 1 of 't' shows something other than images"):
        ours(1)


@pytest.fixture
def exported(tiny_folder, tmp_path):
    """Loads the plug-in anew, as a run of lmms-eval with this seed does."""
    from visual_depth.lmms_plugin.model import Exported

    def load(seed=0, **arguments):
        torch.manual_seed(seed)
        model = Exported(str(tmp_path), **arguments)
        model.task_dict = {"t": {"test": [[picture(1)]]}}
        return model

    write_record(tmp_path, source=str(tiny_folder("llava")), cut=1)
    return load


def asking(prompt="What is it?", **options):
    return SimpleNamespace(args=(prompt, options, list, 0, "t", "test"))


def test_sampled_repeats_differ_and_follow_the_seed_alone(exported):
    repeats = [asking(max_new_tokens=6, temperature=5.0)] * 8
    replies = exported().generate_until(repeats)
    assert len(set(replies)) == 8
    assert exported(batch_size=3).generate_until(repeats) == replies != exported(seed=1).generate_until(repeats)


def test_a_reply_gets_the_room_that_the_context_has_left(exported):
    model = exported(batch_size=2)
    expected = model.generate_until([asking(max_new_tokens=5), asking(max_new_tokens=2)])
    chat = model._model._backend.chat
    chat.context = chat(Turn((picture(1),), "What is it?"))["input_ids"].shape[1] + 4
    assert model.generate_until([asking(max_new_tokens=4096), asking(max_new_tokens=2)]) == expected
    with pytest.raises(InputError, match="the model takes"):
        model.generate_until([asking("What is it? " * 20, max_new_tokens=1)])
