"""Running an exported setting."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL.Image import Image

from visual_depth.backends.backend import Backend
from visual_depth.backends.cascade import answered
from visual_depth.config import plugins
from visual_depth.config.servers import checked_endpoint, checked_variable, is_key_allowed
from visual_depth.data import cells, chat_body, chats, logs
from visual_depth.data.prompts import UNLIMITED_TOKENS, Wording, forms_of, likeliest
from visual_depth.data.sample import Sample, files_of
from visual_depth.data.tasks import check_question
from visual_depth.errors import InputError
from visual_depth.methods import registry
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Call, Method, Variant
from visual_depth.methods.on_server import calls_for
from visual_depth.methods.registry import built_in, from_entry
from visual_depth.methods.variants import LoadOptions
from visual_depth.names import DPI
from visual_depth.requests import Greedy, Request, Strategy, Turn
from visual_depth.scoring.conventions import FOLLOWS
from visual_depth.scoring.coordinates import rescaled
from visual_depth.scoring.regions import size_and_scale
from visual_depth.store.identity import read_record, weights_fingerprint

if TYPE_CHECKING:
    from visual_depth.backends.server.server import Server

Place = str | PathLike[str]
LOADING = ("revision", "base_revision", "dtype", "processor", "quantization")


class CutModel:
    """An exported setting, as `load_cut` returns it.

    `method` is the setting. `cut` is its layer if the setting is a cut, and otherwise None.
    """

    def __init__(self, backend: Backend, method: Method, asking: Mapping[str, Any] | None = None) -> None:
        backend.prepare([method])
        self.method = method
        self.cut = method.layer if isinstance(method, Cut) else None
        self._backend, self._asking = backend, asking or {}
        self._wording = Wording.of(self._asking)

    def generate(self, images: Sequence[Image], prompt: str, max_new_tokens: int = 32) -> str:
        """Returns the greedy reply to a whole prompt of your own. Only the study's system prompt is added."""
        return self.generate_batch([(images, prompt)], max_new_tokens)[0]

    def generate_batch(self, requests: Sequence[tuple[Sequence[Image], str]], max_new_tokens: int = 32) -> list[str]:
        """Does what `generate` does for each (images, prompt), and decodes them as one batch."""
        greedy = Greedy(max_new_tokens)
        return self.replies((Turn(tuple(images), prompt), greedy) for images, prompt in requests)

    def answer(self, images: Sequence[Image | Place], question: str = "", options: Sequence[str] = ()) -> str:
        """Returns the reply that the study would have scored, with the study's wording, system prompt and length.

        For a question with options the reply is a letter. Leave out what the task does not have. An image may be the
        path of a document. If the study asked for each field in turn, no question gives them all, as JSON.
        """
        return self.answer_batch([(images, question, options)])[0]

    def answer_batch(self, questions: Iterable[Sequence[Any]]) -> list[str]:
        """Does what `answer` does for each (images, question, options), and decodes them as one batch."""
        fields = fields if isinstance(fields := self._asking.get("fields"), dict) else {}
        asked: list[Sequence[Any]] = [(self._pages(images), *rest) for images, *rest in questions]
        in_turn, turns = [bool(fields) and not any(each[1:]) for each in asked], list[tuple[Turn, Strategy]]()
        for each, by_field in zip(asked, in_turn, strict=True):
            turns += (
                [self._as_studied(each[0], one) for one in fields.values()] if by_field else [self._as_studied(*each)]
            )
        replies = iter(self.replies(turns))
        return [
            json.dumps(dict(zip(fields, replies, strict=False)), ensure_ascii=False) if by_field else next(replies)
            for by_field in in_turn
        ]

    def _pages(self, images: Sequence[Image | Place]) -> list[Image | bytes]:
        dpi = self._asking.get("dpi", DPI)
        return [page for each in images for page in ([each] if isinstance(each, Image) else files_of(each, dpi=dpi))]

    def reply_to(self, request: Mapping[str, Any]) -> str:
        """Returns the reply to the body of an OpenAI chat request, as a study of a log asks it.

        Its images are data URLs. It keeps all its turns and fields. Calls of tools are returned as JSON.
        """
        if not (row := logs.unfolded({"body": dict(request)})):
            raise InputError("a request has `messages`, each with a `role` and its `content`")
        logged, images = row[chats.LOGGED], cells.images(row.get("image"))
        if len(held := tuple(image for image in images if isinstance(image, bytes))) < len(images):
            raise InputError("a request's images are data URLs: no file or address is opened")
        body = logged.placing(len(held))
        system, messages = chat_body.system_of(body) or None, chat_body.chat_of(body)
        turn = Turn(held, "", system=system, messages=messages, request=json.dumps(body))
        strategy = Greedy(chat_body.limit_of(body) or UNLIMITED_TOKENS)
        return self._texts([Request(turn, self.method, strategy)])[0]

    def replies(self, asked: Iterable[tuple[Turn, Strategy]]) -> list[str]:
        system, method = self._wording.system, self.method
        requests = [Request(replace(turn, system=turn.system or system), method, strategy) for turn, strategy in asked]
        return self._texts(requests)

    def _texts(self, requests: Sequence[Request]) -> list[str]:
        replies = answered(self._backend.answer, requests, self._backend.layers)
        for number, reply in enumerate(replies, 1):
            if reply.failure:
                raise InputError(f"request {number} of {len(replies)} got no reply: {reply.failure}")
        if not self._asking.get(FOLLOWS):
            return [reply.text for reply in replies]
        return [rescaled(pair[1].text, size_and_scale(*pair)[1]) for pair in zip(requests, replies, strict=True)]

    def _as_studied(
        self, images: Sequence[Image | bytes], question: str = "", options: Sequence[str] = ()
    ) -> tuple[Turn, Strategy]:
        if not (task := self._asking.get("task")):
            raise InputError("this export holds no dataset's prompt: call `generate`, or export again with --dataset")
        check_question(task, self._wording, question, options)
        sample = Sample("", (), question, tuple(options), (), "")
        form = forms_of(sample, task)[0]
        turn = replace(self._wording.turn(sample, form), images=tuple(images))
        return turn, likeliest(sample, form, self._asking["max_new_tokens"])


def load_cut(
    folder: Place,
    *,
    source: Place | None = None,
    device: str = "auto",
    code: Place | Sequence[Place] = (),
    keys: Mapping[str, str] = {},
) -> CutModel:
    """Loads what `visual-depth export` wrote.

    `source` says where a local base model has moved to, and `device` is `auto`, `cpu` or `cuda`. `code` names the files
    or modules of a method of your own. `keys` names, for each endpoint, the environment variable whose key may go
    there. It is not needed for a key that you have sent there from this machine before.
    """
    folder = Path(folder).expanduser()
    record = read_record(folder)
    method = method_of(record, [code] if isinstance(code, str | PathLike) else code)
    backend: Backend
    if "endpoint" in record:
        backend = server_of(record, method, keys)
    elif not method.passes and (variant := method.model_variant().to_load):
        backend = _variant_of(folder, record, source, device, variant)
    else:
        backend = model_of(folder, record, source, device)
    return CutModel(backend, method, record.get("asking"))


def server_of(record: Mapping[str, Any], method: Method, keys: Mapping[str, str], **more: Any) -> "Server":
    """Connects to an export's servers. A folder may come from anyone, so its word alone sends no key anywhere."""
    from visual_depth.backends.server.server import connect

    allowed = {checked_endpoint(endpoint): checked_variable(variable) for endpoint, variable in keys.items()}
    endpoint, named = checked_endpoint(record["endpoint"]), record["api_key_env"]
    base = Call(endpoint, record["source"], allowed.get(endpoint) or (named and checked_variable(named)))
    for call in (base, *calls_for(method, base)):
        variable, place = call.api_key_env, call.endpoint
        if variable and allowed.get(place) != variable and not is_key_allowed(variable, place):
            raise InputError(
                f"this export would send the key in {variable} to {place}. If you trust that, say so: "
                f"load_cut(folder, keys={ {place: variable}!r}), or `verify --key {variable}={place}`"
            )
    # A study's default budget is no limit for production.
    return connect(endpoint, base.source, api_key_env=base.api_key_env, body=record["body"], budget={}, **more)


def model_of(
    folder: Path, record: Mapping[str, Any], source: Place | None, device: str, with_adapter: bool = True, **more: Any
) -> Any:
    from visual_depth.backends.engine.adapters import checked_record  # A served export needs no torch.
    from visual_depth.backends.loading import load_model

    base = _base_options(record, source, device)
    _check_same_weights(folder, record, base.source)
    vlm = load_model(**base._asdict(), **more)
    checked_record(vlm, folder)
    vlm.hooks.counts_flops = False
    if with_adapter and (folder / "adapter_config.json").exists():
        from visual_depth.backends.engine.merging import merge_adapter

        merge_adapter(vlm.model, folder)
    return vlm


def _variant_of(folder: Path, record: Mapping[str, Any], source: Place | None, device: str, variant: Variant) -> Any:
    """Loads only the weights that a setting runs on, since base never answers for it."""
    from visual_depth.backends.loading import load_variant

    base = _base_options(record, source, device)
    if not variant.model:
        _check_same_weights(folder, record, base.source)
    vlm = load_variant(base, variant)
    vlm.hooks.counts_flops = False
    return vlm


def _base_options(record: Mapping[str, Any], source: Place | None, device: str) -> LoadOptions:
    stated = {key: record[key] for key in LOADING if key in record}
    return LoadOptions(str(source or record["source"]), device=device, **stated)


def _check_same_weights(folder: Path, record: Mapping[str, Any], source: str) -> None:
    if record.get("fingerprint") and weights_fingerprint(source) not in (None, record["fingerprint"]):
        raise InputError(f"{folder} was made for other weights: the files in {source} are not those that were studied")


def method_of(record: Mapping[str, Any], code: Sequence[Place]) -> Method:
    """Rebuilds an export's setting. A folder may come from anyone, so it runs only code that the caller names."""
    if "cut" in record:
        return Cut(record["cut"])
    given = {plugins.source_hash(plugins.load(str(each))): each for each in code}

    def find(use: str) -> type[Method]:
        origin, _, name = use.rpartition(":")
        if not origin:
            return built_in(name)
        if not given:
            raise InputError(f"{name} is a method of your own. Name its code: load_cut(folder, code={origin!r})")
        if (studied := record.get("sources", {}).get(name)) not in given:
            raise InputError(f"none of the given code is the {origin} that was studied: was it edited since?")
        return registry.find(f"{given[studied]}:{name}")

    return from_entry(record["method"], find)
