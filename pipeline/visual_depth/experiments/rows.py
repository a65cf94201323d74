"""A sample's replies as rows of generations."""

from collections.abc import Iterator, Sequence

from visual_depth.data.sample import Sample
from visual_depth.experiments.question import Asked
from visual_depth.names import SECTIONS
from visual_depth.requests import Chain, Greedy, Reply
from visual_depth.scoring.answers import before_any_tag, section_of
from visual_depth.spec.jobs import Comparing, Generating
from visual_depth.store.parquet import Row


def rows_of(sample: Sample, answered: Sequence[tuple[Asked, Reply]], settings: Generating) -> Iterator[Row]:
    own = {"sample": sample.id, "image": sample.image_key, "truth": sample.truth, "choices": sample.choices}
    bases = {asked.form: reply for asked, reply in answered if asked.columns.get("control") == "base"}
    for (form, columns, request), reply in answered:
        # The counts are those of the sample's own prompt, whatever a control or a method made of it.
        counts = {"image_tokens": bases[form].image_tokens, "text_tokens": bases[form].text_tokens}
        row = {**settings.columns, **own, "form": form, **counts, **columns}
        if isinstance(request.strategy, Chain):
            yield from (row | section for section in _sections(reply, request.strategy))
        else:
            most = request.strategy.max_new_tokens if isinstance(request.strategy, Greedy) else 1
            yield row | {
                "text": reply.text,
                "token_ids": reply.token_ids,
                "new_tokens": min(len(reply.token_ids) + 1, most),
                "first_token_kl": reply.first_token_kl,
                "letter_mass": reply.letter_mass,
                "trace": reply.trace.to_json() if reply.trace and isinstance(settings, Comparing) else None,
            }


def _sections(reply: Reply, chain: Chain) -> Iterator[Row]:
    for index, section in enumerate(SECTIONS):
        if chain.staged:
            yield {"section": section, "text": before_any_tag(reply.texts[index]), "token_ids": reply.parts[index]}
        else:  # Each section's row keeps the whole chain's tokens.
            yield {"section": section, "text": section_of(reply.text, section), "token_ids": reply.token_ids}
