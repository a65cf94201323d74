"""From samples to requests, and from requests to rows of replies."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from visual_depth.backends.cascade import passes_of, reply_to
from visual_depth.config.reads import files_read
from visual_depth.data.prompts import Wording, asks_for, forms_of, likeliest, written_form
from visual_depth.data.sample import Sample
from visual_depth.errors import InputError
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method
from visual_depth.methods.registry import adapter_name, has_known_code, runs_own_code
from visual_depth.names import BASE, FIELD, SECTIONS, Form
from visual_depth.requests import Adapter, Chain, Greedy, Reply, Request, Strategy, Turn, key_of
from visual_depth.scoring.answers import before_any_tag, section_of
from visual_depth.scoring.coordinates import coordinates_in
from visual_depth.scoring.regions import size_and_scale
from visual_depth.store import replies
from visual_depth.store.parquet import Row
from visual_depth.store.replies import WEIGHED, ReplyStore

# The images of so many samples are held at once. No batch takes more, and it bounds the memory of a large shard.
SAMPLES_IN_MEMORY = 256
CONTROLS = ("noise_floor", "no_image", "wrong_image")


@dataclass(frozen=True)
class PromptFormat:
    """How a dataset's samples are turned into prompts, and how long a reply may be."""

    dataset: str
    task: str
    wording: Wording
    max_new_tokens: int = 1

    def turn(self, sample: Sample, form: Form | None = None) -> Turn:
        """Returns the sample's prompt, by default in its first form."""
        name = f"sample '{sample.id}'" + f" of '{self.dataset}'" * bool(self.dataset)
        return self.wording.turn(sample, form or forms_of(sample, self.task)[0], name)

    def turns(self, sample: Sample) -> list[Turn]:
        return [self.turn(sample, form) for form in forms_of(sample, self.task)]

    def request(self, sample: Sample, method: Method) -> Request:
        """Returns the request for the sample's greedy reply, in its first form."""
        return Request(
            self.turn(sample), method, likeliest(sample, forms_of(sample, self.task)[0], self.max_new_tokens)
        )

    def plain_turn(self, sample: Sample) -> Turn:
        """Returns the prompt with no start of a reply, which is the one whose states are measured."""
        return replace(self.turn(sample), reply_start="")


class ModelInfo(NamedTuple):
    """What can be known of a model without loading it."""

    layers: int
    adapters: Mapping[str, Adapter]
    """The model's adapters, by the name of each one's folder."""
    layer_order: Sequence[int] = ()
    """The ranking of the layers, for the methods that need one."""

    def adapter(self, setting: Method) -> Adapter:
        return self.adapters[adapter_name(setting)]


class LabeledRequest(NamedTuple):
    sample: Sample
    form: Form
    columns: Mapping[str, Any]
    """The columns that tell its row from the sample's other rows."""
    request: Request


@dataclass(frozen=True)
class SampleContext:
    """A sample in its place among the drawn samples, with what it takes to ask a model about it."""

    drawn_samples: Sequence[Sample]
    index: int
    prompt_format: PromptFormat
    model: ModelInfo

    @cached_property
    def sample(self) -> Sample:
        return self.drawn_samples[self.index]

    @cached_property
    def wrong_images(self) -> tuple[bytes, ...] | None:
        """As many images as the sample has, taken from the next drawn sample that shows none of its own."""
        own = self.sample.images
        if not own:
            return ()
        for offset in range(1, len(self.drawn_samples)):
            other = self.drawn_samples[(self.index + offset) % len(self.drawn_samples)].images
            if other and set(own).isdisjoint(other):
                return tuple(other[index % len(other)] for index in range(len(own)))
        return None

    @property
    def questions(self) -> list["Question"]:
        """The sample as a question in each of its forms."""
        return [Question(self, form) for form in forms_of(self.sample, self.prompt_format.task)]

    @property
    def written(self) -> "Question":
        """The form of the sample whose reply the model writes out."""
        return Question(self, written_form(self.prompt_format.task, self.sample))


@dataclass(frozen=True)
class Question:
    """A sample in one form, and the requests that are made of it."""

    context: SampleContext
    form: Form

    @cached_property
    def turn(self) -> Turn:
        return self.context.prompt_format.turn(self.context.sample, self.form)

    def ask(self, method: Method, columns: Mapping[str, Any], **changes: Any) -> LabeledRequest:
        """Returns the request for the greedy reply, with any `changes` to its fields."""
        greedy = likeliest(self.context.sample, self.form, self.context.prompt_format.max_new_tokens)
        request = replace(Request(self.turn, method, greedy, reference=self.turn), **changes)
        return LabeledRequest(self.context.sample, self.form, columns, request)

    def base(self, **columns: Any) -> LabeledRequest:
        layers = self.context.model.layers
        return self.ask(Cut(layers), {"control": BASE, "cut": layers, **columns})

    def controls(self, wanted: Collection[str] = CONTROLS) -> Iterator[LabeledRequest]:
        """Yields base once more in another batch, base without the image, and base with another sample's image."""
        layers = self.context.model.layers
        changes: dict[str, dict[str, Any]] = {
            "noise_floor": {"replica": 1},
            "no_image": {"turn": replace(self.turn, images=())},
        }
        if "wrong_image" in wanted and (wrong := self.context.wrong_images) is not None:
            changes["wrong_image"] = {"turn": replace(self.turn, images=wrong)}
        for control in (control for control in changes if control in wanted):
            yield self.ask(Cut(layers), {"control": control, "cut": layers}, **changes[control])


@dataclass(frozen=True)
class Candidate:
    """A candidate is a method, with the model variant that it names, and perhaps an adapter distilled for it."""

    method: Method
    adapted: bool = False

    @property
    def label(self) -> str:
        return self.method.label + "+adapter" * self.adapted

    @property
    def columns(self) -> Row:
        return {"method": type(self.method).__name__, "setting": self.label, "adapted": self.adapted}


def settings_and_controls(
    context: SampleContext, settings: Iterable[Candidate], controls: Collection[str] = CONTROLS
) -> Iterator[LabeledRequest]:
    """Yields the requests that a comparison of settings makes about one sample."""
    question = context.questions[0]
    yield question.base()
    for setting in settings:
        adapter = context.model.adapter(setting.method) if setting.adapted else None
        yield question.ask(setting.method, setting.columns, adapter=adapter)
    yield from question.controls(controls)


# A backend's `answer`. It may stop early, as it does when a search's time is up.
AnswerBatches = Callable[[list[Request]], Iterable[Mapping[Request, Reply]]]


class RepliesInMemory(dict[str, Reply]):
    """Stands in for the reply store where no file may be written, so that no request is sent twice."""

    def read(self, keys: Collection[str]) -> dict[str, Reply]:
        return {key: reply for key in keys if (reply := self.get(key.removesuffix(WEIGHED)))}

    def add(self, new: Mapping[str, Reply]) -> None:
        self.update({key.removesuffix(WEIGHED): reply for key, reply in new.items()})


def ask(
    answer: AnswerBatches | None,
    samples: Iterable[Iterable[LabeledRequest]],
    layers: int,
    store: ReplyStore | RepliesInMemory,
) -> Iterator[list[Row]]:
    """Yields each sample's rows, up to the first sample that `answer` left unfinished.

    `answer` is called for what the store lacks, and may be None if it lacks nothing.
    """
    pending = map(list, samples)
    while part := list(islice(pending, SAMPLES_IN_MEMORY)):
        passes = _answers(answer, [each.request for asked in part for each in asked], layers, store)
        for asked in part:
            requests = [each.request for each in asked]
            if not all(each in passes for request in requests for each in passes_of(request, layers)):
                return
            yield list(_rows(asked, {each: reply for each in requests if (reply := reply_to(each, passes, layers))}))


def keyed_passes(request: Request, layers: int) -> dict[Request, str]:
    """Returns a request's passes with their keys in a store. A cascade has both, so that any threshold is free."""
    first, *second = passes_of(request, layers)
    return {each: key_of(each) for each in second} | {first: key_of(first) + WEIGHED * bool(second)}


def _answers(
    answer: AnswerBatches | None, asked: list[Request], layers: int, store: ReplyStore | RepliesInMemory
) -> dict[Request, Reply]:
    """Returns the replies to the requests' passes. Each batch is stored as it ends, so a killed job loses only one."""
    requests, keys = [each for request in asked for each in passes_of(request, layers)], dict[Request, str]()
    for request in asked:
        for each, key in keyed_passes(request, layers).items():
            if has_known_code(each.method):
                keys[each] = max(key, keys.get(each, key))
    stored = store.read(set(keys.values()))
    answers = {request: stored[key] for request, key in keys.items() if key in stored}
    # Of two equal requests, the one that asks for more is sent.
    distinct = {each: each for each in (*requests, *(each for each in requests if each.needs_log_probabilities))}
    if missing := [request for request in distinct.values() if request not in answers]:
        if not answer:
            raise InputError("replies vanished from the store while they were read: run again")
        files = []
        for batch in answer(missing):
            answers |= batch
            if new := {keys[each]: _with_reads(each, reply) for each, reply in batch.items() if each in keys}:
                files.append(store.add(new))
        replies.merge([file for file in files if file])
    return answers


def _with_reads(request: Request, reply: Reply) -> Reply:
    return replace(reply, reads=json.dumps(files_read())) if runs_own_code(request.method) else reply


def _rows(asked: Sequence[LabeledRequest], answers: Mapping[Request, Reply]) -> Iterator[Row]:
    """Yields the rows of one sample's replies."""
    bases = {each.form: answers[each.request] for each in asked if each.columns.get("control") == BASE}
    image = asked[0].sample.image_key if asked else None
    for sample, form, columns, request in asked:
        reply, strategy = answers[request], request.strategy
        row: Row = {"sample": sample.id, "image": image, "truth": sample.truth, "choices": sample.choices, "form": form}
        row["subsets"] = list(filter(None, [sample.subset, sample.field and FIELD + sample.field]))
        # The counts are those of the sample's own prompt, whatever a control or a method made of it.
        row |= {"image_tokens": bases[form].image_tokens, "text_tokens": bases[form].text_tokens, **columns}
        if isinstance(strategy, Chain):
            yield from (row | section for section in _sections(reply, strategy))
            continue
        has_trace = reply is bases[form] or "setting" in columns
        if coordinates_in(reply.text):
            row |= dict(zip(("image_size", "image_scale"), size_and_scale(request, reply), strict=True))
        yield row | {
            "asks_for": asks_for(f"{request.turn.system or ''}\n{request.turn.text}"),
            "text": reply.text,
            "token_ids": reply.token_ids,
            "new_tokens": written_tokens(reply, strategy),
            "logged_limit": isinstance(strategy, Greedy) and strategy.max_new_tokens == sample.max_new_tokens,
            "first_token_kl": reply.first_token_kl,
            "letter_mass": reply.letter_mass,
            "log_probability": reply.log_probability,
            "failure": reply.failure,
            "trace": reply.trace.to_json() if reply.trace and has_trace else None,
        }


def written_tokens(reply: Reply, strategy: Strategy) -> int:
    """Returns how many tokens were generated for a reply, with its end token if it has one."""
    return min(len(reply.token_ids) + 1, strategy.max_new_tokens if isinstance(strategy, Greedy) else 1)


def _sections(reply: Reply, chain: Chain) -> Iterator[Row]:
    for index, section in enumerate(SECTIONS):
        if chain.staged:
            yield {"section": section, "text": before_any_tag(reply.texts[index]), "token_ids": reply.parts[index]}
        else:  # Each section's row keeps the whole chain's tokens.
            yield {"section": section, "text": section_of(reply.text, section), "token_ids": reply.token_ids}
