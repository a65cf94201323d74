"""The connection to one endpoint, through the official client. Its key goes nowhere else, and appears in no message."""

import json
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urljoin

import openai

from visual_depth.config.servers import key_in
from visual_depth.errors import InputError, nearest
from visual_depth.files import digest_of

# The client's pauses between them add up to about 15 s.
RETRIES = 5
REPLY_SECONDS, CONNECT_SECONDS, ASKING_SECONDS = 600, 5, 12
HINTS = {
    400: "If it refuses a field, leave that out with the model's `body`, as in {logprobs: null}",
    401: "Check the variable that `api_key_env` names",
    403: "Check the variable that `api_key_env` names",
    404: "Check the `source`, and that the endpoint ends as the server wants, usually in /v1",
}
# By what it calls the owner of its models: its name, and the page that has its version.
SOFTWARE = {
    "llamacpp": ("llama.cpp", "props"),
    "vllm": ("vLLM", "version"),
    "sglang": ("SGLang", "get_server_info"),
    "library": ("Ollama", "api/version"),
}
# Of the server's entry for a model: what tells its weights, and what else may change its replies.
WEIGHTS, SETUP = ("root", "meta", "digest"), ("id", "owned_by", "max_model_len")


class Description(NamedTuple):
    """What a server says of itself, and of the model that it serves."""

    software: str
    weights: str
    setup: str
    process: str | None
    """A marker that changes when the server is started again, if it has one."""


class Connection:
    def __init__(
        self, endpoint: str, api_key_env: str | None, timeout: float | None, on_retry: Callable[[], None]
    ) -> None:
        self.endpoint, self._key, self._on_retry = endpoint, key_in(api_key_env), on_retry
        self._thread = threading.local()
        # A redirect, or a proxy on plain HTTP, would show the images to another host.
        hooks = {"request": [self._before_sending]}
        http = openai.DefaultHttpxClient(
            follow_redirects=False, trust_env=endpoint.startswith("https"), event_hooks=hooks
        )
        waits = openai.Timeout(timeout or REPLY_SECONDS, connect=CONNECT_SECONDS)
        self._client = openai.OpenAI(
            base_url=endpoint, api_key=self._key or "none", timeout=waits, max_retries=RETRIES, http_client=http
        )

    def _before_sending(self, request: Any) -> None:
        # The client takes these from the environment, where they are meant for OpenAI.
        for header in () if request.url.host == "api.openai.com" else ("OpenAI-Organization", "OpenAI-Project"):
            request.headers.pop(header, None)
        if request.method == "POST":
            self._thread.attempts += 1
            if self._thread.attempts > 1:
                self._on_retry()

    def complete(self, body: Mapping[str, Any]) -> tuple[Any, bool]:
        """Returns the server's answer to a chat request, and whether it came at the first attempt."""
        self._thread.attempts = 0
        try:
            answer: Any = self._client.post("/chat/completions", body=body, cast_to=object)
        except (openai.OpenAIError, ValueError) as error:
            raise self._failure(error) from None
        if self._key and self._key in (text := json.dumps(answer)) and "error" in answer:
            answer = self._without_key(text)
        return answer, self._thread.attempts == 1

    def describe(self, source: str) -> Description:
        listing = self._get("/models")
        models = {str(each.get("id")): each for each in listing.get("data") or ()}
        own = next((each for each in models.values() if source in _names_of(each)), None)
        if models and not own:
            raise InputError(
                f"the server at {self.endpoint} does not serve '{source}'; the nearest of its models is "
                f"'{nearest(source, models)}'"
            )
        own = own or {"id": source}
        name, page = SOFTWARE.get(str(own.get("owned_by")), ("an OpenAI-compatible server", None))
        about = self._get(urljoin(self.endpoint, page)) if page else {}
        version = about.get("build_info") or about.get("version")
        weights = {key: own[key] for key in WEIGHTS if own.get(key)} or own["id"]
        if name == "Ollama":  # Elsewhere this date is that of the request, or of the server's start.
            weights = [weights, own.get("created")]
        setup = [own.get(key) for key in SETUP] + [about.get(key) for key in ("model_path", "chat_template")]
        software = f"{name} {version or 'of an unknown version'}"
        return Description(software, digest_of(weights), digest_of([setup, version]), about.get("media_marker"))

    def is_alive(self) -> bool:
        with suppress(InputError):
            self._get("/models", retries=0)
            return True
        return False

    def _get(self, path: str, retries: int = 2) -> dict[str, Any]:
        """Returns a JSON page of the server's, which is empty if the server lacks that page."""
        client = self._client.with_options(timeout=ASKING_SECONDS, max_retries=retries)
        try:
            page = client.get(path, cast_to=object)
        except (openai.OpenAIError, ValueError) as error:
            if getattr(error, "status_code", None) in (404, 405, 501) or (
                not retries and hasattr(error, "status_code")
            ):
                return {}
            raise self._failure(error) from None
        return page if isinstance(page, dict) else {}

    def _failure(self, error: Exception) -> InputError:
        if isinstance(error.__cause__, InputError):
            return error.__cause__
        if isinstance(error, openai.APIStatusError):
            said = " ".join(self._without_key(error.response.text).split())[:300]
            cause = ". ".join(filter(None, (f"answered {error.status_code}: {said}", HINTS.get(error.status_code))))
        elif isinstance(error, openai.APITimeoutError):
            cause = "did not answer in time. If it is only slow, raise `timeout` or lower `in_flight`"
        else:
            cause = self._without_key(f"gave no answer: {error.__cause__ or error}")
        return InputError(f"the server at {self.endpoint} {cause}")

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "(the key)") if self._key else text


def _names_of(model: Mapping[str, Any]) -> list[str]:
    name = str(model.get("id"))
    return [name, name.removeprefix("models/"), name.removesuffix(":latest"), *(model.get("aliases") or ())]
