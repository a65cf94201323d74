import csv
import io

import pytest

from visual_depth.cli import main
from visual_depth.store import parquet

HOSTILE = "=1+1 | *a_b* <i>x</i> \\input{f} 5% --\x1b[2J\nend"
# The share of base's decoder FLOPs, and the score on each dataset that it ran on.
SETTINGS = {
    "base": (1.0, {"charts": 0.5, "photos": 0.8}),
    "A(2)": (0.502, {"charts": 0.25, "photos": 0.8}),
    "A(1)": (0.3, {"charts": 0.5, "photos": 0.8}),
    "B(1)": (0.7, {"charts": 0.4}),
}


@pytest.fixture
def printed(tmp_path, capsys):
    tables = {"methods": [], "method_costs": [], "controls/methods": []}
    for setting, (share, scores) in SETTINGS.items():
        for dataset, mean in scores.items():
            keys = {"model": "m", "dataset": dataset, "task": "short", "method": setting.partition("(")[0]}
            keys |= {"setting": setting, "adapted": False}
            tables["method_costs"].append(keys | {"gflops": 90 + 10 * share, "vision_gflops": 90})
            for metric, against, own in (
                ("anls", "truth", 0.1),
                ("exact_match", "base", 1),
                ("exact_match", "truth", mean),
            ):
                row = keys | {
                    "metric": metric,
                    "against": against,
                    "mean": own,
                    "retained": mean / SETTINGS["base"][1][dataset],
                }
                tables["controls/methods" if setting == "base" else "methods"].append(row | {"control": "base"})
    tables["methods_samples"] = [{"sample": "[1]", "text": HOSTILE, "truth": ["007", "é"], "first_token_kl": 1e-5}]
    for name, rows in tables.items():
        parquet.write(tmp_path / "tables" / f"{name}.parquet", name.partition("/")[0], [rows], {})

    def run(*arguments, status=0):
        assert main(["table", str(tmp_path), *arguments]) == status
        return capsys.readouterr()[status]

    return run


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_methods_stand_at_their_costliest_setting_within_each_budget(printed):
    table = rows(printed("methods", "--format", "csv"))
    charts = "charts (exact_match, against truth)"
    assert [(row["budget"], row["setting"], row[charts], row["kept"]) for row in table] == [
        ("1.0", "base", "0.5", "1.0"),
        ("0.75", "A(2)", "0.25", "0.75"),
        ("0.75", "B(1)", "0.4", ""),
        ("0.5", "A(2)", "0.25", "0.75"),
    ]
    assert (float(table[2]["spent"]), float(table[2]["all_flops"])) == pytest.approx((0.7, 0.97))
    chosen = ("--of", "flops", "--budgets", "0.93", "--where", "metric=anls", "--where", "dataset=photos")
    _, only = rows(printed("methods", "--format", "csv", *chosen))
    assert (only["setting"], only["photos (anls, against truth)"], len(only)) == ("A(1)", "0.1", 7)
    assert len(rows(printed("methods", "--long", "--format", "csv", "--where", "adapted=False"))) == 15


def test_methods_are_compared_by_the_metric_that_chose_the_best_setting(printed, tmp_path):
    decided = [{"model": "m", "dataset": "charts", "metric": "anls"}]
    parquet.write(tmp_path / "tables" / "best_setting.parquet", "best_setting", [decided], {})
    base, *_ = rows(printed("methods", "--format", "csv"))
    assert (base["charts (anls, against truth)"], base["photos (exact_match, against truth)"]) == ("0.1", "0.8")
    base, *_ = rows(printed("methods", "--format", "csv", "--where", "metric=exact_match"))
    assert base["charts (exact_match, against truth)"] == "0.5"


def test_users_text_stays_text_in_each_format(printed):
    (row,) = rows(printed("methods_samples", "--format", "csv"))
    assert (row["text"], row["truth"]) == ("'" + HOSTILE, '["007", "é"]')
    text, markdown, latex = (printed("methods_samples", "--format", each) for each in ("text", "markdown", "latex"))
    assert len(text.splitlines()) == 3 and r"--\x1b[2J\nend" in text and "1e-05" in text and "bleu" not in text
    assert r"| =1+1 \| \*a\_b\* \<i\>x\</i\> \\input{f} 5% --\\x1b\[2J\\nend |" in markdown
    assert r"\textless{}/i\textgreater{} \textbackslash{}input\{f\} 5\% {-}-" in latex and "\n {[}1]" in latex


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["method"], "no table 'method'; it has controls/methods, method_costs, methods"),
        (["methods", "--where", "metric"], "takes COLUMN=VALUE"),
        (["methods", "--where", "metrik=anls"], "the nearest is 'metric'"),
        (["methods", "--where", "metric=ansl"], "no row has 'ansl' as its metric; the nearest is 'anls'"),
        (["methods", "--budgets", "64"], "shares of base's cost"),
        (["method_costs", "--of", "flops"], "for the table `methods`"),
    ],
)
def test_bad_arguments_are_named(printed, arguments, cause):
    assert cause in printed(*arguments, status=1)


def test_a_damaged_table_is_not_printed(printed, tmp_path):
    path = tmp_path / "tables/method_costs.parquet"
    content = bytearray(path.read_bytes())
    content[20] ^= 1
    path.write_bytes(content)
    assert "method_costs.parquet is damaged" in printed("methods", status=1)
