"""From samples to requests, and from requests to rows of replies."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from visual_depth.backends.backend import Backend
from visual_depth.backends.cascade import passes_of, reply_to
from visual_depth.config.reads import files_read
from visual_depth.data.prompts import Wording, forms_of, likeliest, written_form
from visual_depth.data.sample import Sample
from visual_depth.errors import InputError
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method
from visual_depth.methods.registry import adapter_name, has_known_code, runs_own_code
from visual_depth.names import BASE, SECTIONS, Form
from visual_depth.requests import Adapter, Chain, Greedy, Reply, Request, Turn, key_of
from visual_depth.scoring.answers import before_any_tag, section_of
from visual_depth.store import replies
from visual_depth.store.parquet import Row
from visual_depth.store.replies import WEIGHED, ReplyStore

# Their images are held at once. It is more than any wave takes, and bounds the memory of a very large shard.
SAMPLES_IN_MEMORY = 256
CONTROLS = ("noise_floor", "no_image", "wrong_image")


@dataclass(frozen=True)
class PromptFormat:
    """How a dataset's samples are put to a model."""

    dataset: str
    task: str
    wording: Wording
    max_new_tokens: int = 1

    def turn(self, sample: Sample, form: Form | None = None) -> Turn:
        """By default in the sample's first form."""
        name = f"sample '{sample.id}'" + f" of '{self.dataset}'" * bool(self.dataset)
        return self.wording.turn(sample, form or forms_of(sample, self.task)[0], name)

    def turns(self, sample: Sample) -> list[Turn]:
        return [self.turn(sample, form) for form in forms_of(sample, self.task)]

    def request(self, sample: Sample, method: Method) -> Request:
        """For its likeliest reply, in its first form."""
        return Request(
            self.turn(sample), method, likeliest(sample, forms_of(sample, self.task)[0], self.max_new_tokens)
        )

    def plain_turn(self, sample: Sample) -> Turn:
        """With no start of a reply: the prompt whose states are measured."""
        return replace(self.turn(sample), reply_start="")


class ModelInfo(NamedTuple):
    """What can be known of a model without loading it."""

    layers: int
    adapters: Mapping[str, Adapter]
    """By the name of each one's folder."""
    layer_order: Sequence[int] = ()
    """For the methods that need the layers ranked."""

    def adapter(self, setting: Method) -> Adapter:
        return self.adapters[adapter_name(setting)]


class LabeledRequest(NamedTuple):
    sample: Sample
    form: Form
    columns: Mapping[str, Any]
    """What tells its row from the sample's others."""
    request: Request


@dataclass(frozen=True)
class SampleContext:
    """A sample in its place in the draw, about to be put to a model."""

    draw: Sequence[Sample]
    index: int
    prompt_format: PromptFormat
    model: ModelInfo

    @cached_property
    def sample(self) -> Sample:
        return self.draw[self.index]

    @cached_property
    def wrong_images(self) -> tuple[bytes, ...] | None:
        """As many images as the sample has, from the next sample of the whole draw that shows none of them."""
        own = self.sample.images
        if not own:
            return ()
        for offset in range(1, len(self.draw)):
            other = self.draw[(self.index + offset) % len(self.draw)].images
            if other and set(own).isdisjoint(other):
                return tuple(other[index % len(other)] for index in range(len(own)))
        return None

    @property
    def questions(self) -> list["Question"]:
        """One in each of the sample's forms."""
        return [Question(self, form) for form in forms_of(self.sample, self.prompt_format.task)]

    @property
    def written(self) -> "Question":
        """The one whose reply the model writes out."""
        return Question(self, written_form(self.prompt_format.task, self.sample))


@dataclass(frozen=True)
class Question:
    """A case in one form, and the requests that are made of it."""

    context: SampleContext
    form: Form

    @cached_property
    def turn(self) -> Turn:
        return self.context.prompt_format.turn(self.context.sample, self.form)

    def ask(self, method: Method, columns: Mapping[str, Any], **changes: Any) -> LabeledRequest:
        """Its greedy reply, unless `changes` to the request say otherwise."""
        greedy = likeliest(self.context.sample, self.form, self.context.prompt_format.max_new_tokens)
        request = replace(Request(self.turn, method, greedy, reference=self.turn), **changes)
        return LabeledRequest(self.context.sample, self.form, columns, request)

    def base(self, **columns: Any) -> LabeledRequest:
        layers = self.context.model.layers
        return self.ask(Cut(layers), {"control": BASE, "cut": layers, **columns})

    def controls(self, wanted: Collection[str] = CONTROLS) -> Iterator[LabeledRequest]:
        """Base once more in another batch, base without the image, and base with another sample's."""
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
class Setting:
    """A method with its parameters filled in, and perhaps an adapter that was distilled for it."""

    method: Method
    adapted: bool = False

    @property
    def label(self) -> str:
        return self.method.label + "+adapter" * self.adapted

    @property
    def columns(self) -> Row:
        return {"method": type(self.method).__name__, "setting": self.label, "adapted": self.adapted}


def settings_and_controls(
    context: SampleContext, settings: Iterable[Setting], controls: Collection[str] = CONTROLS
) -> Iterator[LabeledRequest]:
    """What a comparison of settings asks about a sample."""
    question = context.questions[0]
    yield question.base()
    for setting in settings:
        adapter = context.model.adapter(setting.method) if setting.adapted else None
        yield question.ask(setting.method, setting.columns, adapter=adapter)
    yield from question.controls(controls)


def ask(
    backend: Backend | None,
    samples: Iterable[Iterable[LabeledRequest]],
    layers: int,
    store: ReplyStore | None = None,
) -> Iterator[list[Row]]:
    """Each sample's rows. The backend answers what the store lacks; there need be none if it lacks nothing."""
    pending = map(list, samples)
    while part := list(islice(pending, SAMPLES_IN_MEMORY)):
        requests = [each.request for asked in part for each in asked]
        passes = _answers(backend, requests, layers, store)
        answers = {request: reply for request in requests if (reply := reply_to(request, passes, layers))}
        yield from (list(_rows(asked, answers)) for asked in part)


def keyed_passes(request: Request, layers: int) -> dict[Request, str]:
    """What a backend answers for it, with the keys in a store. Both passes of a cascade, so any threshold is free."""
    first, *second = passes_of(request, layers)
    return {each: key_of(each) for each in second} | {first: key_of(first) + WEIGHED * bool(second)}


def _answers(
    backend: Backend | None, asked: list[Request], layers: int, store: ReplyStore | None
) -> dict[Request, Reply]:
    """Each wave is stored as it finishes, so a killed job loses at most one."""
    requests, keys = [each for request in asked for each in passes_of(request, layers)], dict[Request, str]()
    for request in asked if store else ():
        for each, key in keyed_passes(request, layers).items():
            if has_known_code(each.method):
                keys[each] = max(key, keys.get(each, key))
    stored = store.read(set(keys.values())) if store else {}
    answers = {request: stored[key] for request, key in keys.items() if key in stored}
    if missing := [request for request in requests if request not in answers]:
        if not backend:
            raise InputError("replies vanished from the store while they were read: run again")
        pieces = []
        for wave in backend.answer(missing):
            answers |= wave
            if store and (
                new := {keys[each]: _with_reads(each, reply) for each, reply in wave.items() if each in keys}
            ):
                pieces.append(store.add(new))
        replies.merge(pieces)
    return answers


def _with_reads(request: Request, reply: Reply) -> Reply:
    return replace(reply, reads=json.dumps(files_read())) if runs_own_code(request.method) else reply


def _rows(asked: Sequence[LabeledRequest], answers: Mapping[Request, Reply]) -> Iterator[Row]:
    """Of one sample."""
    bases = {each.form: answers[each.request] for each in asked if each.columns.get("control") == BASE}
    image = asked[0].sample.image_key if asked else None
    for sample, form, columns, request in asked:
        reply, strategy = answers[request], request.strategy
        row: Row = {"sample": sample.id, "image": image, "truth": sample.truth, "choices": sample.choices, "form": form}
        # The counts are those of the sample's own prompt, whatever a control or a method made of it.
        row |= {"image_tokens": bases[form].image_tokens, "text_tokens": bases[form].text_tokens, **columns}
        if isinstance(strategy, Chain):
            yield from (row | section for section in _sections(reply, strategy))
            continue
        is_priced = reply is bases[form] or "setting" in columns
        yield row | {
            "text": reply.text,
            "token_ids": reply.token_ids,
            "new_tokens": min(len(reply.token_ids) + 1, strategy.max_new_tokens if isinstance(strategy, Greedy) else 1),
            "logged_limit": isinstance(strategy, Greedy) and strategy.max_new_tokens == sample.max_new_tokens,
            "first_token_kl": reply.first_token_kl,
            "letter_mass": reply.letter_mass,
            "log_probability": reply.log_probability,
            "trace": reply.trace.to_json() if reply.trace and is_priced else None,
        }


def _sections(reply: Reply, chain: Chain) -> Iterator[Row]:
    for index, section in enumerate(SECTIONS):
        if chain.staged:
            yield {"section": section, "text": before_any_tag(reply.texts[index]), "token_ids": reply.parts[index]}
        else:  # Each section's row keeps the whole chain's tokens.
            yield {"section": section, "text": section_of(reply.text, section), "token_ids": reply.token_ids}
