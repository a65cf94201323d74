"""Reads the samples of an entry of `datasets`, whatever its format."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path

from visual_depth.config.entries import Dataset
from visual_depth.data import tasks
from visual_depth.data.benchmarks import definition
from visual_depth.data.draw import Draw, chosen_subsets
from visual_depth.data.formats import blink, chartqa, demo, flickr8k, folder, lmms_eval, m3cot, table
from visual_depth.data.image_refs import ImageRef, file_of, image_reader, page_of
from visual_depth.data.images import open_image
from visual_depth.data.origins import Hub, Origin, local_path, locate
from visual_depth.data.pages import checked_pages, pages_of
from visual_depth.data.records import Listing, Part, Record, Survey, distinct_images, remarks_on
from visual_depth.data.sample import Sample
from visual_depth.errors import Faults, InputError
from visual_depth.names import Format, Split, Task


@dataclass(frozen=True)
class Published:
    """A public dataset, and what is known of it without a download."""

    read: Callable[[Origin, Dataset], Listing]
    hub_id: str
    task: Task
    training_size: int
    subsets: tuple[str, ...] | None


OWN_FILES: dict[Format, Callable[[Path, Dataset], Listing]] = {"folder": folder.read, "table": table.read}
PUBLISHED: dict[Format, Published] = {
    "blink": Published(blink.read, "BLINK-Benchmark/BLINK", "choice", 0, blink.SUBSETS),
    "chartqa": Published(chartqa.read, "HuggingFaceM4/ChartQA", "short", 28_299, chartqa.SUBSETS),
    "flickr8k": Published(flickr8k.read, "jxie/flickr8k", "caption", 6_000, ()),
    "m3cot": Published(m3cot.read, "LightChen2333/M3CoT", "choice", 7_973, m3cot.SUBSETS),
}


def survey(dataset: Dataset, seed: int) -> Survey:
    """Returns a summary of what a dataset holds, without decoding an image."""
    with _naming(dataset):
        hub = _on_hub(dataset)
        if hub and (stated := [count for count in (dataset.size, dataset.limit) if count]):
            published = _published(dataset)
            task = tasks.settled_task(dataset, published.task)
            if published.subsets is not None:
                chosen_subsets(dataset.subsets, published.subsets)
            training_size = dataset.train_limit or published.training_size
            return Survey(task, min(stated), training_size, min(stated), [], [], hub, *_defaults(dataset, task, []))
        task, (evaluation, training), listing = _select(dataset, seed, "evaluation", "training")
    local = not hub and dataset.format != "demo"
    listed = (*listing.evaluation.records, *training.records)
    return Survey(
        task,
        len(evaluation.records),
        len(training.records),
        distinct_images(evaluation.records),
        _files(evaluation) if local else [],
        _files(training) if local else [],
        hub,
        *_defaults(dataset, task, [*evaluation.records, *training.records]),
        list(remarks_on(evaluation.records, task)),
        listing.reading,
        local and not any(file_of(image) for record in listed for image in record.images),
        any(file.suffix.lower() == ".pdf" for file in _files(evaluation)),
    )


def local_tables(dataset: Dataset) -> list[Path]:
    """Returns the files of a local source that could hold images, without reading any."""
    with _naming(dataset):
        if dataset.format in ("demo", "folder") or _on_hub(dataset):
            return []
        path = local_path(dataset.source or "")
    patterns = ("*.parquet", "*/*.parquet", "*/*/*.parquet")
    return sorted(file for each in patterns for file in path.glob(each) if file.is_file()) if path.is_dir() else [path]


def drawn_records(dataset: Dataset, seed: int) -> list[Record]:
    """Returns the records of the evaluation samples, in sampling order, without reading an image."""
    with _naming(dataset):
        return _select(dataset, seed, "evaluation")[1][0].records


def read_samples(dataset: Dataset, seed: int, split: Split) -> Iterator[Sample]:
    """Yields a split's samples in sampling order, with one sample's images in memory at a time."""
    with _naming(dataset):
        _, (part,), listing = _select(dataset, seed, split)
        with image_reader(image for record in part.records for image in record.images) as read:
            # The questions about a document often follow each other, and rendering it takes time.
            shown = lru_cache(1)(lambda image: pages_of(read(image), page_of(image), dataset.dpi))
            for record in map(listing.completed, part.records):
                files = ([read(image)] if record.messages else shown(image) for image in record.images)
                given = record.question, record.choices, record.answers, record.subset, record.group or None
                own = record.system, record.messages, record.max_new_tokens, "".join(record.request) or None
                yield Sample(record.id, (*chain(*files),), *given, record.doc or None, *own, record.field or None)


def subset_sizes(dataset: Dataset, seed: int) -> dict[str, int]:
    """Returns each subset's size in the source. Sampling ignores the sizes, so the statistics weight by them."""
    if dataset.format == "demo":
        return {}  # They are generated, so the samples are all that there is.
    with _naming(dataset):
        listing = _listing(dataset)
        task = tasks.task_of(dataset, listing.evaluation.records)
        return dict(Counter(record.subset for record in tasks.posed(Draw(listing, dataset, seed).pool, task)))


def check_samples(dataset: Dataset, seed: int, splits: Sequence[Split] = ("evaluation", "training")) -> None:
    """Decodes each drawn image, and reports all that are unreadable or beyond a limit."""
    with _naming(dataset), Faults() as faults:
        _, parts, listing = _select(dataset, seed, *splits)
        records, pages = [record for part in parts for record in part.records], dict[ImageRef, int]()
        with image_reader(image for record in records for image in record.images) as read:
            for record in records:
                for number, image in enumerate(record.images, 1):
                    if image not in pages:
                        pages[image] = 1
                        with faults.at(_image_label(record, number)):
                            if record.messages:  # A logged request has one place for it.
                                open_image(read(image))
                            else:
                                pages[image] = checked_pages(read(image), page_of(image), dataset.dpi)
                with faults.at(record.where):
                    count = sum(pages[image] for image in record.images)
                    tasks.check_limits(listing.completed(record), count, dataset.own_question)


def prefetch(dataset: Dataset) -> None:
    """Downloads a Hub dataset, after which it can be read offline."""
    with _naming(dataset):
        if _on_hub(dataset):
            _listing(dataset).training()


@contextmanager
def _naming(dataset: Dataset) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"dataset '{dataset.name}': {error}") from None


def _published(dataset: Dataset) -> Published:
    if dataset.format != "lmms-eval":
        return PUBLISHED[dataset.format]
    return Published(lmms_eval.read, definition(dataset.benchmark_name).config["dataset_path"], "benchmark", 0, None)


def _defaults(dataset: Dataset, task: Task, records: Sequence[Record]) -> tuple[int, str | None]:
    """Returns the dataset's defaults for `max_new_tokens` and `template`."""
    if task == "benchmark":
        return definition(dataset.benchmark_name).max_new_tokens, None
    new_tokens, template = tasks.defaults_for(records, task, dataset.own_question)
    if dataset.format == "chartqa" and task == "short":
        template = chartqa.TEMPLATE
    return new_tokens, None if dataset.own_question else template


def _origin(dataset: Dataset) -> Origin:
    return locate(dataset.source or _published(dataset).hub_id, dataset.revision)


def _on_hub(dataset: Dataset) -> bool:
    return dataset.format not in ("demo", *OWN_FILES) and isinstance(_origin(dataset), Hub)


def _listing(dataset: Dataset) -> Listing:
    if dataset.format in OWN_FILES:
        return OWN_FILES[dataset.format](local_path(dataset.source or ""), dataset)
    return _published(dataset).read(_origin(dataset), dataset)


def _select(dataset: Dataset, seed: int, *splits: Split) -> tuple[Task, list[Part], Listing]:
    """Returns the task, the sampled records of these splits as adapted to that task, and the source's listing."""
    if dataset.format == "demo":
        task = dataset.task or "caption"
        chosen_subsets(dataset.subsets, [demo.LABELS] * (task == "short"))
        tasks.settled_task(dataset, task)
        return task, [Part(demo.records(dataset, task, seed, split), []) for split in splits], Listing(Part([], []))
    listing = _listing(dataset)
    draw = Draw(listing, dataset, seed)
    drawn = [draw.evaluation if split == "evaluation" else draw.training for split in splits]
    task = tasks.task_of(dataset, listing.evaluation.records)
    if not tasks.posed(draw.evaluation.records, task):
        raise InputError("no drawn sample has an image to caption")
    return task, [Part(tasks.posed(part.records, task), part.files) for part in drawn], listing


def _files(part: Part) -> list[Path]:
    images = (file_of(image) for record in part.records for image in record.images)
    return list(dict.fromkeys([*part.files, *filter(None, images)]))


def _image_label(record: Record, number: int) -> str:
    image = record.images[number - 1]
    if not file_of(image):
        return f"{record.where}, image {number}"
    return record.where if record.where == str(image) else f"{record.where}, {image}"
