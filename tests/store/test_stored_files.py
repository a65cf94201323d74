import errno
import json
import random
from pathlib import Path

import polars as pl
import pytest
import torch

from visual_depth import InputError
from visual_depth.cli import main
from visual_depth.paper.geometry import Geometry
from visual_depth.store import parquet
from visual_depth.store.schemas import SCHEMAS
from visual_depth.study.experiment import Score
from visual_depth.workflow.status import Audit

SCORES = "scores/truncation/tiny/questions.parquet"
SHARD = "generations/truncation/tiny/questions/0.parquet"


@pytest.fixture
def results(copied):
    return Path("results").absolute()


def unsound(results, capsys):
    status = main(["audit", str(results), "--json"])
    return status, {
        each["path"]: each["state"] for each in json.loads(capsys.readouterr().out) if each["state"] != "sound"
    }


def test_a_flipped_byte_anywhere_is_damage(results):
    whole = (results / SHARD).read_bytes()
    for at in [
        0,
        len(whole) - 1,
        whole.rfind(parquet.CHECKSUM_KEY) + 30,
        *random.Random(0).sample(range(len(whole)), 300),
    ]:
        (results / SHARD).write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert Audit(results).of(SHARD).state == "damaged", at


@pytest.mark.parametrize("name", [SHARD, "adapters/tiny/questions/cut-2/adapter_model.safetensors"])
@pytest.mark.parametrize("length", [0, 900])
def test_a_cut_off_file_is_damage(results, capsys, name, length):
    (results / name).write_bytes((results / name).read_bytes()[:length])
    assert unsound(results, capsys) == (1, {name: "damaged"})


def test_a_deleted_input_is_named(results, capsys):
    (results / SCORES).unlink()
    status, states = unsound(results, capsys)
    assert (status, states["tables/truncation.parquet"], set(states.values())) == (
        0,
        "missing input",
        {"missing input"},
    )


def test_staleness_follows_the_lineage(results, capsys, monkeypatch):
    parquet.write(results / SHARD, "generations", [], parquet.read_footer(results / SHARD).provenance)
    monkeypatch.setattr(Geometry, "version", 2)
    _, states = unsound(results, capsys)
    assert set(states.values()) == {"stale"}
    assert {SCORES, "tables/truncation.parquet", "tables/geometry.parquet"} <= states.keys()
    assert "tables/recovery.parquet" not in states


def test_show_gives_provenance_lineage_rows_and_a_way_to_rebuild(results, capsys):
    assert main(["show", str(results / SCORES)]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("dtype: float32", f"{SHARD} (sound)", "$ exact_match", "visual-depth run"))


def test_no_job_computes_from_a_damaged_input(results):
    (results / SHARD).write_bytes((results / SHARD).read_bytes().replace(b"PAR1", b"PAR2", 1))
    with pytest.raises(InputError, match=r"0\.parquet is damaged"):
        Score(root=results, inputs={"generations": [SHARD]}).provenance()


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path = tmp_path / "loss.parquet"
    parquet.write(path, "loss", [[{"step": 1}]], {})

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        parquet.write(path, "loss", [[{"step": 2}]], {})
    assert (list(tmp_path.iterdir()), pl.read_parquet(path)["step"].item()) == ([path], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_activations_are_stored_without_loss(dtype):
    matrix = torch.tensor([[15692.123, -1e-7, 0.1], [torch.finfo(dtype).max, 0, 1]]).to(dtype)
    assert torch.equal(torch.from_numpy(parquet.as_array(parquet.as_row(matrix))), matrix.float())


def test_the_docs_give_every_column():
    documented = (Path(__file__).parents[2] / "docs" / "outputs.md").read_text()
    columns = {name.removesuffix("_truth") for schema in SCHEMAS.values() for name in schema.names}
    assert not {column for column in columns if f"`{column}`" not in documented}
