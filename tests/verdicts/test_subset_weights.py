"""The draw takes subsets in turn, whatever their sizes. The statistics must undo that."""

from visual_depth.stages.job import Job

from tasks.sample_files import entry, png, write
from visual_depth.stages import samples
from visual_depth.store import parquet


def test_the_samples_file_records_the_size_of_every_subset_drawn_or_not(tmp_path):
    sizes = {"common": 9, "rare": 2, "rarer": 1}
    for number, subset in enumerate(name for name, size in sizes.items() for _ in range(size)):
        write(tmp_path / "photos" / subset / f"{number}.png", png(number))
    dataset = entry("folder", tmp_path / "photos", limit=2)
    settings = {"entry": dataset.model_dump(), "split": "evaluation", "task": "caption", "seed": 0}
    samples.run(Job("samples", settings, tmp_path, [], [tmp_path / "samples.parquet"]))
    footer = parquet.verified(tmp_path / "samples.parquet")
    assert (footer.rows, footer.provenance["subset_sizes"]) == (2, sizes)
