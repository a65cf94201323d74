"""Generates a direct answer and a reasoning chain at each cut."""

from collections.abc import Iterator

from visual_depth.engine.chains import staged
from visual_depth.engine.strategies import Greedy
from visual_depth.spec.names import SECTIONS
from visual_depth.stages.cases import Case
from visual_depth.stages.job import Job
from visual_depth.stages.question import Question
from visual_depth.stages.shard import Shard
from visual_depth.stages.truncation import cuts_and_controls
from visual_depth.store.parquet import Row
from visual_depth.tasks.answers import TAG, before_any_tag, section_of
from visual_depth.tasks.prompts import chain_sections


def run(job: Job) -> None:
    Shard(job).write(_rows)


def _rows(shard: Shard, cases: list[Case]) -> Iterator[Row]:
    direct = Question(shard, cases[0], "letter")
    for output, base, keys in cuts_and_controls(direct, direct.greedy):
        yield direct.row(output, base, regime="direct", section="answer", **keys)

    chain, vlm = Question(shard, cases[0], "chain"), shard.vlm
    in_stages = staged(vlm.processor.tokenizer, chain_sections(shard.settings["section_tokens"]), TAG)
    strategy = in_stages if shard.settings["staged"] else Greedy(in_stages.max_steps)
    for output, base, keys in cuts_and_controls(chain, strategy):
        row = chain.row(output, base, regime="chain", first_token_kl=None, new_tokens=None, **keys)
        for index, section in enumerate(SECTIONS):
            if shard.settings["staged"]:
                part = output.parts[index]
                yield row | {"section": section, "text": before_any_tag(vlm.text_of(part)), "token_ids": part}
            else:  # Each section's row keeps the whole chain's tokens.
                yield row | {"section": section, "text": section_of(output.text, section)}
