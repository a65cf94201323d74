"""Computes the metrics that a config adds: a function of the user's, or a metric of Hugging Face's `evaluate`."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from visual_depth.config import plugins
from visual_depth.config.metrics import AddedMetric
from visual_depth.errors import InputError
from visual_depth.store.parquet import Row

# A reply, and the texts that it is scored against.
Scored = tuple[str, tuple[str, ...]]
# A metric's scores of these two show which way it runs.
SENTENCE, UNRELATED = "the quick brown fox jumps over a lazy dog", "zzz qqq"
CORPUS_PROBE = 50


class Added:
    """An added metric, which is loaded when it is first used. `where` names the config's key in messages."""

    def __init__(self, entry: AddedMetric, where: str = "metrics") -> None:
        self.entry, self.name, self._where = entry, entry.name, f"{where}: {entry.use}"
        self._scores: dict[Scored, float] = {}

    @property
    def files(self) -> set[Path]:
        """The user's files that define it."""
        if not (source := self.entry.of_evaluate):
            return self._function[1]
        path = Path(source).expanduser()
        if source.startswith((".", "/", "~")) and not path.exists():
            raise InputError(f"{self._where}: there is no folder {path}")
        return set(path.rglob("*.py")) if path.is_dir() else {path} if path.is_file() else set()

    def check(self) -> None:
        """Loads it, and has a metric of `evaluate` score one reply."""
        self.files  # noqa: B018 - loads a function, or finds a folder
        if self.entry.of_evaluate:
            self.of_corpus([(SENTENCE, (SENTENCE,))])

    def of_reply(self, text: str, references: Sequence[str]) -> float:
        # Deep cuts mostly repeat base's text, and a metric may be slow.
        if (key := (text, tuple(references))) not in self._scores:
            self._scores[key] = self.of_corpus([key]) if self.entry.of_evaluate else self._called(*key)
        return self._scores[key]

    def of_corpus(self, replies: Sequence[Scored]) -> float:
        """Returns the score that a metric of `evaluate` gives these replies together, or NaN if it divides by zero."""
        module, takes_several = self._module
        references = [list(each) if takes_several else each[0] for _, each in replies]
        try:
            result = module.compute(
                predictions=[text for text, _ in replies], references=references, **self.entry.options
            )
        except ZeroDivisionError:  # BLEU does so for an empty reply.
            return math.nan
        except Exception as error:
            raise InputError(f"{self._where} raised {error!r} on replies such as {replies[0][0]!r}") from error
        return self._number(self._chosen(result) if isinstance(result, Mapping) else result, replies[0][0])

    @property
    def is_of_a_corpus(self) -> bool:
        """Says whether its score of several replies differs from their mean, by the replies that it has scored."""
        if not (self.entry.of_evaluate and self._scores):
            return False
        spread = sorted(self._scores, key=self._scores.__getitem__)[:: math.ceil(len(self._scores) / CORPUS_PROBE)]
        return any(map(math.isnan, self._scores.values())) or not math.isclose(
            self.of_corpus(spread), fmean(map(self._scores.__getitem__, spread)), rel_tol=1e-6, abs_tol=1e-9
        )

    def as_quality(self) -> Callable[[str, list[str]], float]:
        """Returns it as a score from 0 to 1 that rises with quality. An error rate becomes its complement."""
        best = self.of_reply(SENTENCE, [SENTENCE]) if self.entry.of_evaluate else 1.0
        worst = self.of_reply(UNRELATED, [SENTENCE]) if self.entry.of_evaluate else 0.0
        is_error = best == 0 < worst <= 1
        if not is_error and not best > worst >= 0:
            raise InputError(
                f"{self._where} gives {best:g} for a right reply and {worst:g} for a wrong one, so it is neither a "
                "score nor an error rate from 0 to 1. Decide by a function of your own that rescales it"
            )

        def quality(text: str, references: list[str]) -> float:
            if not self.entry.of_evaluate:
                return self.of_reply(text, references)
            if not any(references):
                return float(not text)
            value = self.of_reply(text, references)
            return 0.0 if math.isnan(value) else min(1.0, max(0.0, 1 - value if is_error else value / best))

        quality.__name__ = f"1 - {self.name}" if is_error else self.name
        return quality

    def _called(self, text: str, references: Sequence[str]) -> float:
        function = self._function[0]
        try:
            value = function(text, list(references), **self.entry.options)
        except Exception as error:
            raise InputError(f"{self._where} raised {error!r} on {text!r}") from error
        if not math.isfinite(number := self._number(value, text)):
            raise InputError(f"{self._where} returned {value!r} on {text!r}, not a finite number")
        return number

    def _chosen(self, results: Mapping[str, Any]) -> Any:
        usual = [Path(self.entry.of_evaluate or "").stem, "score", *(results if len(results) == 1 else ())]
        for key in (key for key in ([self.entry.key] if self.entry.key else usual) if key in results):
            return fmean(results[key]) if isinstance(results[key], list) else results[key]
        raise InputError(f"{self._where} gives {', '.join(results)}: name one, as in {{use: ..., key: {min(results)}}}")

    def _number(self, value: Any, text: str) -> float:
        if (number := as_number(value)) is None:
            raise InputError(f"{self._where} returned {value!r} on {text!r}, not a number")
        return number

    @cached_property
    def _function(self) -> tuple[Callable[..., Any], set[Path]]:
        source, _, name = self.entry.use.rpartition(":")
        try:
            module = plugins.load(source)
        except InputError as error:
            raise InputError(f"{self._where}: {error}") from error
        if not callable(function := vars(module).get(name)):
            raise InputError(f"{self._where}: '{source}' has no function '{name}'")
        check_signature(function, self._where, self.entry.options)
        return function, plugins.source_files(module) if getattr(module, "__file__", None) else set()

    @cached_property
    def _module(self) -> tuple[Any, bool]:
        """The loaded metric of `evaluate`, and whether it takes several references for a reply."""
        import evaluate  # It takes seconds.

        try:
            module = evaluate.load(str(Path(self.entry.of_evaluate or "").expanduser()), keep_in_memory=True)
        except Exception as error:
            raise InputError(f"{self._where} cannot be loaded: {error}") from error
        forms = module.features if isinstance(module.features, list) else [module.features]
        return module, any(hasattr(form.get("references"), "feature") for form in forms)


def as_number(value: Any) -> float | None:
    """Returns what a metric gave as a float, or None if it is no number."""
    # NumPy's booleans are not Real; `item` turns any NumPy scalar into Python's own.
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return float(value) if isinstance(value, Real) else None


def check_signature(function: Callable[..., Any], name: str, options: Mapping[str, Any] = {}) -> None:
    try:
        inspect.signature(function).bind("text", ["reference"], **options)
    except (TypeError, ValueError):
        raise InputError(
            f"{name} must take two arguments, (text, references)" + ", and its options" * bool(options)
        ) from None


def references_of(row: Row) -> dict[str, tuple[str, ...]]:
    """Returns what a reply is scored against, by the suffix of the score's column. An empty text is no reference."""
    truth = () if row["section"] else tuple(filter(None, row["truth"] or ()))
    found = {"": tuple(filter(None, [row["base_text"]])), "_truth": truth}
    return {} if row["form"] == "index_answer" else {suffix: texts for suffix, texts in found.items() if texts}


def add_scores(rows: list[Row], metrics: Sequence[Added]) -> list[Row]:
    """Adds the metrics' scores to scored rows of whole samples. A failure is scored as an empty reply."""
    left_out = {row["sample"] for row in rows if row["control"] == "base" and row.get("failure")}
    for row in (row for row in rows if metrics and row["sample"] not in left_out):
        for suffix, references in references_of(row).items():
            scores = {each.name + suffix: each.of_reply(row["text"], references) for each in metrics}
            row |= {name: score for name, score in scores.items() if not math.isnan(score)}
    return rows
