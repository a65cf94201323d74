import pytest

from tiny_study import QUESTIONS, TinyStudy


@pytest.fixture(scope="session")
def finished(tiny_folder, tmp_path_factory):
    """Every stage and task, in a folder whose name needs quoting."""
    folder = tmp_path_factory.mktemp("whole") / "Zoë's study; $HOME"
    study = TinyStudy(
        folder,
        tiny_folder("qwen2_5_vl"),
        datasets=[
            QUESTIONS,
            {"name": "my photos", "format": "demo", "limit": 2, "max_new_tokens": 5, "stages": ["truncation"]},
            {"name": "shapes", "format": "demo", "task": "choice", "limit": 3, "stages": ["truncation", "reasoning"]},
        ],
        methods=["Resolution", {"use": "ShortV", "frozen": 2}],
        substitution={"step": 3},
        recovery={"cuts": [3], "rank": 2, "learning_rate": 0.02},
        reasoning={"cuts": ["50%"], "section_tokens": 4},
    )
    study.output = study.run()
    return study
