from pathlib import Path

import pytest

from tiny_models import picture

SIZES = [(96, 64), (40, 90), (64, 64), (150, 50), (70, 30), (33, 47), (120, 110), (50, 50)]


@pytest.fixture
def images(tmp_path, monkeypatch):
    """The working folder has them, with a table of questions on them. Its last two rows are for training."""
    monkeypatch.chdir(tmp_path)
    images = [picture(n).resize(size) for n, size in enumerate(SIZES)]
    for n, image in enumerate(images):
        image.save(f"{n}.png")
    rows = [f"{n},{n}.png,What is {n}?,{'train' if n > 5 else 'test'}" for n in range(len(images))]
    Path("t.csv").write_text("\n".join(["id,image,question,split", *rows]))
    return images[:6]


@pytest.fixture
def config_for(tiny_folder):
    def config(methods, family="smolvlm", processor=None, **keys):
        dataset = {"name": "d", "format": "table", "source": "t.csv", "max_new_tokens": 4, "stages": ["methods"]}
        return {
            "models": [{"name": "tiny", "source": str(tiny_folder(family)), "processor": processor}],
            "datasets": [dataset | keys],
            "methods": methods,
            "cost": {"timed_samples": 1},
            "recovery": {"rank": 2, "batch_size": 1, "epochs": 3, "learning_rate": 0.05},
            "recommendation": {"retain": 0.3},
        }

    return config
