"""A pack holds a study's results and nothing of its data, and the audit notices any change to it."""

import json
from pathlib import Path

import polars as pl
import pytest

from visual_depth.cli import main
from visual_depth.store import parquet
from visual_depth.study.experiment import Score


@pytest.fixture
def packed(copied):
    assert main(["pack", "results", "packed"]) == 0
    return Path("packed")


def test_it_has_every_reply_and_table_and_none_of_the_data(packed, copied, monkeypatch):
    for name in ("tables/truncation.parquet", "scores/truncation/tiny/questions.parquet"):
        own, whole = (
            pl.read_parquet(root / name).drop("truth", "choices", strict=False) for root in (packed, Path("results"))
        )
        assert own.equals(whole)
    for path in packed.rglob("*.parquet"):
        content = str(pl.read_parquet(path).drop("text", "base_text", strict=False).rows())
        content += json.dumps(parquet.read_footer(path).provenance)
        assert not any(secret in content for secret in ("What is number", "'001'", "PNG", str(copied.folder))), path
    assert {path.name for path in packed.iterdir()} == {
        "contents.parquet",
        "costs",
        "models",
        "samples",
        "scores",
        "tables",
    }
    monkeypatch.setattr(Score, "version", Score.version + 1)
    assert main(["audit", "packed", "--strict"]) == main(["table", "packed", "truncation"]) == 0


@pytest.mark.parametrize("harm", ["delete", "flip a byte", "rewrite"])
def test_the_audit_fails_if_a_file_was_touched(packed, harm):
    path = packed / "tables/truncation.parquet"
    if harm == "delete":
        path.unlink()
    elif harm == "flip a byte":
        path.write_bytes(path.read_bytes().replace(b"PAR1", b"PAR2", 1))
    else:
        rows = pl.read_parquet(path).with_columns(mean=1.0).to_dicts()
        parquet.write(path, "truncation", [rows], parquet.read_footer(path).provenance)
    assert main(["audit", "packed"]) == 1


def test_what_is_not_sound_is_not_packed(copied, capsys):
    path = Path("results/tables/truncation.parquet")
    path.write_bytes(path.read_bytes()[:-9])
    assert main(["pack", "results", "packed"]) == 1 and not Path("packed").exists()
    assert "truncation.parquet is damaged" in capsys.readouterr().err


def test_an_export_is_refused_with_its_reason(packed, capsys):
    assert main(["export", "packed", "out", "--cut", "1"]) == 1 and "packed is a pack" in capsys.readouterr().err
