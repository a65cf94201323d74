"""Small images and datasets, made as the tests need them."""

from io import BytesIO
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from visual_depth.config.entries import Dataset
from visual_depth.data.sources import read_samples, survey
from visual_depth.errors import InputError


def encoded(image, format="PNG", **options):
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(number):
    """A different image for each number."""
    return encoded(Image.new("RGB", (8, 6), (number % 256, number // 256, 7)))


def write(name, content):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_parquet(name, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), write(name, b""), **options)


def entry(format, source=None, **keys):
    return Dataset(name="mine", format=format, source=source and str(source), **keys)


def samples(dataset, split="evaluation", seed=0):
    return list(read_samples(dataset, seed, split))


def by_id(dataset, split="evaluation"):
    return {sample.id: sample for sample in samples(dataset, split)}


def refusal(dataset, step=survey):
    with pytest.raises(InputError) as raised:
        step(dataset, 0)
    return str(raised.value)
