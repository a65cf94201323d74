"""Reuses activations, adapters and costs after a change that the model cannot see, such as a corrected answer.

Before a run, each such result that is about to be remade is set aside under a key of what the model was really given.
Its job looks there first.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from visual_depth.errors import InputError
from visual_depth.files import atomic, digest_of
from visual_depth.names import BASE
from visual_depth.store import parquet
from visual_depth.store.identity import Identity, model_key, servers_key
from visual_depth.study.model import OnModel
from visual_depth.study.settings import layer_order

EARLIER = "cache/earlier"
UNFINISHED = "cache/unfinished"
# What a job reads of base's generations.
BASE_COLUMNS = ["sample", "form", "token_ids", "image_tokens", "text_tokens", "new_tokens"]


class Reusable(OnModel):
    def make(self) -> None:
        if earlier := self._earlier_result():
            self._restore(earlier)
            self.note("kept, since nothing that the model sees has changed")
        else:
            super().make()
        shutil.rmtree(self._place, ignore_errors=True)

    def needs_model(self) -> bool:
        return not self._earlier_result()

    def made_by(self, identity: Identity) -> dict[str, Any]:
        return super().made_by(identity) | {"content": self.content_key}

    def set_aside(self, key: str | None = None) -> None:
        """Keeps the current result for reuse, as hard links, which take no room.

        On a file system without hard links, the result is simply made again.
        """
        path = self.output()
        with suppress(InputError, OSError):
            provenance = parquet.verified(path).provenance
            if key := key or provenance.get("content"):
                with atomic(self._place / key) as draft:
                    draft.mkdir()
                    for name in (path.name, *provenance.get("attachments", ())):
                        os.link(path.with_name(name), draft / name)

    @property
    def unfinished(self) -> Path:
        """Returns the folder for the job's partial work. Only a job with the same model inputs will find it."""
        return self.root / UNFINISHED / self.content_key

    @property
    def indices(self) -> range:
        """Returns the indices of the samples that the model sees."""
        return range(len(self.drawn_samples))

    @property
    def content_key(self) -> str:
        model = model_key({**self.weights, **self.loading.model_dump()})
        return digest_of(
            [
                [self.rule, self.version],
                self.settings,
                model,
                *servers_key(self.weights, "fingerprint", "prices"),
                *self._seen(),
            ]
        )

    def _seen(self) -> Iterator[str]:
        for sample in map(self.drawn_samples.__getitem__, self.indices):
            yield digest_of([sample.id, [turn.content for turn in self.prompt_format.turns(sample)]])
        if order := layer_order(self.paths("calibration")):
            yield str(order)
        for path in sorted(self.paths("generations")):
            rows = pq.read_table(path, columns=[*BASE_COLUMNS, "control"]).to_pylist()
            yield digest_of([row for row in rows if row["control"] == BASE])

    @property
    def _place(self) -> Path:
        return self.root / EARLIER / digest_of(self.output().relative_to(self.root).as_posix())

    def _earlier_result(self) -> Path | None:
        """Finds what was set aside for this job. A stated dtype also accepts an `auto` that resolved to it."""
        if not self._place.is_dir():
            return None
        under_auto = self.but(loading=self.loading.model_copy(update={"dtype": "auto"}))
        for key in dict.fromkeys([self.content_key, under_auto.content_key]):
            for path in (self._place / key).glob("*.parquet"):
                provenance = parquet.read_footer(path).provenance
                ran_in = provenance["models"][self.model].get("dtype")
                if not self.stale_reason(provenance) and (key == self.content_key or ran_in == self.loading.dtype):
                    return path
        return None

    def _restore(self, earlier: Path) -> None:
        """Writes the earlier result as this job's own."""
        before, now, output = parquet.verified(earlier).provenance, self.provenance(), self.output()
        kept = {key: value for key, value in before.items() if key not in now or key in ("packages", "code", "reads")}
        for attached in before.get("attachments", ()):
            with atomic(output.with_name(attached)) as draft:
                shutil.copyfile(earlier.with_name(attached), draft)
        own = {"models": {self.model: {**before["models"][self.model], **self.weights}}, "content": self.content_key}
        parquet.write(output, before["kind"], parquet.row_groups(earlier), now | kept | own)
