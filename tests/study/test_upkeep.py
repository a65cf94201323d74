"""`plan`, `audit`, `clean` and `export` on a finished study."""

import json
import random
import re
from pathlib import Path

import polars as pl
import pytest
import yaml

from in_process import jobs_of, make, outdated
from tiny_models import picture
from visual_depth import InputError, load_cut
from visual_depth.cli import main
from visual_depth.store.parquet import CACHE_VERSIONS
from visual_depth.workflow.sharing import record_needs

SHARD = "generations/truncation/tiny/questions/0.parquet"
FIGURE = "figures/truncation.png"


def saved(study, **changes):
    Path("my.yaml").write_text(yaml.safe_dump(study.config | changes))
    return "--config", "my.yaml"


def audit(capsys, *options):
    status = main(["audit", "results", "--json", *options])
    return status, {each["path"]: each for each in json.loads(capsys.readouterr().out) if each["state"] != "sound"}


def stored_and_new(capsys, *options):
    assert main(["plan", "--no-timing", *options]) == 0
    counts = re.search(r"([\d,]+) stored, ([\d,]+) new", capsys.readouterr().out).groups()
    return tuple(int(count.replace(",", "")) for count in counts)


def stored_replies():
    return pl.read_parquet("results/cache/replies/*/*/*.parquet").height


def files():
    return {path for path in Path("results").rglob("*") if path.is_file()}


def test_plan_counts_the_generations_that_a_run_writes_and_those_that_are_new(study, capsys):
    written = pl.read_parquet("results/generations/*/*/*/*.parquet").height
    assert stored_and_new(capsys, *saved(study)) == (written, 0)
    assert stored_and_new(capsys, *saved(study, results="empty")) == (0, written)
    before, (_, new) = stored_replies(), stored_and_new(capsys, *saved(study, substitution={"step": 2}))
    make(study.config | {"substitution": {"step": 2}}, "tables/substitution.parquet")
    assert stored_replies() - before == new > 0


def test_audit_compares_with_todays_config_and_data(study, capsys):
    assert audit(capsys, "--strict", *saved(study)) == (0, {})
    status, found = audit(capsys, "--strict", *saved(study, truncation={"cuts": [1]}))
    assert (status, found[SHARD]["reason"], found[FIGURE]["state"]) == (1, "`cuts` changed", "stale")
    assert "Run the study again" in found[SHARD]["mend"] and "tables/geometry.parquet" not in found

    picture(99).save("0.png")
    assert audit(capsys, "--strict") == (0, {})
    status, found = audit(capsys, *saved(study))
    assert (status, found["samples/questions/evaluation.parquet"]["reason"]) == (0, "the data changed")


@pytest.mark.parametrize(("name", "rule"), [(SHARD, "truncation"), (FIGURE, "figure")])
def test_repair_sets_a_damaged_file_aside_and_it_is_remade_without_a_model(study, capsys, name, rule):
    path = Path("results", name)
    whole = path.read_bytes()
    path.write_bytes(whole[:100] + bytes([whole[100] ^ 1]) + whole[101:])
    status, found = audit(capsys)
    assert (status, list(found), found[name]["state"]) == (1, [name], "damaged")
    audit(capsys, "--repair")
    assert Path("results/cache/damaged", f"{name}.damaged").exists()
    assert [job.rule for job in outdated(study.config, name)] == [rule]
    assert not make(study.config, *study.tables, FIGURE)
    assert audit(capsys, "--strict", *saved(study)) == (0, {})


def test_a_damaged_file_of_replies_is_found_and_its_replies_are_computed_again(study, capsys):
    expected = pl.read_parquet(f"results/{SHARD}")["token_ids"]
    for path in Path("results/cache/replies").rglob("*.parquet"):
        path.write_bytes(path.read_bytes().replace(b"PAR1", b"PAR2", 1))
    assert {each["state"] for each in audit(capsys)[1].values()} == {"damaged"}
    Path("results", SHARD).unlink()
    assert make(study.config, SHARD)["loads"] == 1
    assert pl.read_parquet(f"results/{SHARD}")["token_ids"].equals(expected)


def test_clean_shows_and_then_frees_only_what_is_not_needed(study, capsys):
    assert main(["clean", *saved(study), "--yes"]) == 0
    assert "needs all" in capsys.readouterr().out
    Path("results/tables/mine.parquet").write_bytes(b"a file of the user's")
    fewer = {"models": [{"name": "tiny", "source": "./tiny", "stages": ["truncation"]}], "truncation": {"cuts": [1]}}
    before, replies = files(), stored_replies()

    main(["clean", *saved(study, **fewer)])
    assert "Nothing was deleted" in capsys.readouterr().out and files() == before
    main(["clean", *saved(study, **fewer), "--yes"])
    assert not Path("results/adapters").exists() and Path("results/tables/mine.parquet").exists()
    assert stored_replies() == 4 * 5 < replies  # A sample's base, three controls and one cut.
    assert not make(study.config | fewer, "tables/truncation.parquet")


def test_a_cache_of_an_earlier_version_fails_no_audit_and_is_freed(study, capsys, monkeypatch):
    monkeypatch.setitem(CACHE_VERSIONS, "self_check", CACHE_VERSIONS["self_check"] + 1)
    assert audit(capsys, "--strict", *saved(study)) == (0, {})
    before = files()
    main(["clean", *saved(study), "--yes"])
    assert {path.parts[2] for path in before - files()} == {"self_check"}


def test_export_refuses_a_stale_recommendation(study, capsys):
    make(study.config, "tables/recommendation.parquet")
    make(study.config | {"truncation": {"cuts": [1]}}, SHARD)
    assert main(["export", "results", "shipped"]) == 1
    assert "recommendation.parquet is not sound (stale" in capsys.readouterr().err and not Path("shipped").exists()


def test_an_export_with_no_adapter_notices_other_weights(study):
    assert main(["export", "results", "shipped", "--cut", "3"]) == 0
    assert load_cut("shipped", source="tiny").cut == 3
    weights = Path("tiny/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(InputError, match="made for other weights"):
        load_cut("shipped", source="tiny")


@pytest.mark.parametrize("name", ["tables/truncation.parquet", FIGURE])
def test_a_damaged_result_is_remade_by_the_next_run(study, name):
    path = Path("results", name)
    whole, places = path.read_bytes(), random.Random(0)
    for at in [whole.find(b"stage_version"), *places.sample(range(len(whole)), 20)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at:][1:])
        assert [job.outputs for job in outdated(study.config, name)] == [jobs_of(study.config).making(name).outputs], at
    assert not make(study.config, name) and not outdated(study.config, name)


def test_a_users_own_files_are_neither_damaged_nor_moved_nor_freed(study, capsys):
    own = [Path("results", name) for name in ("tables/mine.parquet", "tables/broken.parquet", "figures/mine.png")]
    pl.DataFrame({"a": [1]}).write_parquet(own[0])
    for path in own[1:]:
        path.write_text("mine")
    assert audit(capsys, "--strict", "--repair", *saved(study)) == (0, {})
    assert main(["clean", *saved(study), "--yes"]) == 0 and all(map(Path.exists, own))


@pytest.mark.parametrize("recorded", [True, False])
def test_clean_keeps_what_another_config_in_the_folder_needs(study, capsys, recorded):
    """That config has left a record, or ran under a release that kept none."""
    if recorded:
        record_needs(jobs_of(study.config), Path("theirs.yaml"))
    before, other = files(), {"datasets": [study.config["datasets"][0] | {"name": "other", "stages": ["truncation"]}]}
    make(study.config | other, "tables/truncation.parquet")
    assert main(["clean", *saved(study, **other), "--yes"]) == 0 and before <= files()
    said = capsys.readouterr().out
    assert ("../theirs.yaml needs is kept" in said) == recorded
    Path(re.search(r"delete (\S+) and", said)[1]).unlink()
    assert main(["clean", *saved(study, **other), "--yes"]) == 0 and not Path("results/adapters").exists()
