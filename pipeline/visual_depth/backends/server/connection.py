"""The connection to one endpoint, through the official client. Its key goes nowhere else, and appears in no message."""

import json
import os
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urljoin

import openai

from visual_depth.backends.server.faults import Fault
from visual_depth.config.servers import allow_key, key_in
from visual_depth.files import digest_of

CONNECT_SECONDS, ASKING_SECONDS = 5, 12
OPENAI = "https://api.openai.com/v1"
# By what it calls the owner of its models: its name, and the page that has its version.
SOFTWARE = {
    "llamacpp": ("llama.cpp", "props"),
    "vllm": ("vLLM", "version"),
    "sglang": ("SGLang", "get_server_info"),
    "library": ("Ollama", "api/version"),
}
# Of the server's entry for a model: what tells its weights, and what else may change its replies.
WEIGHTS, SETUP = ("root", "meta", "digest"), ("id", "owned_by", "max_model_len")
# A router names the provider that it chose in one of these.
ROUTING_HEADERS = ("x-litellm-model-id", "x-inference-provider", "x-portkey-provider")


class Description(NamedTuple):
    """What a server says of itself, and of the model that it serves."""

    software: str
    weights: str
    setup: str
    process: str | None
    """A marker that changes when the server is started again, if it has one."""
    other_models: list[str]
    """The models that it lists, if the one that was asked for is not among them."""


class Connection:
    """Sends single requests to an endpoint. It tries nothing again, since each attempt may be billed."""

    def __init__(self, endpoint: str, api_key_env: str | None) -> None:
        self.endpoint, self._key = endpoint, key_in(api_key_env)
        self.is_routed = False
        """Whether an answer has shown that the endpoint chooses a provider for each request."""
        allow_key(api_key_env, endpoint)
        # A redirect, or a proxy on plain HTTP, would show the images to another host.
        hooks: dict[str, Any] = {"request": [self._set_headers], "response": [self._note_routing]}
        # Loading the certificates is slow, so plain HTTP gets a context that trusts none.
        verify = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if endpoint.startswith("http:") else True
        http = openai.DefaultHttpxClient(
            follow_redirects=False, trust_env=endpoint.startswith("https"), verify=verify, event_hooks=hooks
        )
        self._client = openai.OpenAI(base_url=endpoint, api_key=self._key or "none", max_retries=0, http_client=http)

    def _set_headers(self, request: Any) -> None:
        """Keeps the headers that the client takes from the environment for the one endpoint that they were set for."""
        if self.endpoint != os.environ.get("OPENAI_BASE_URL", OPENAI).rstrip("/"):
            request.headers.clear()
            request.headers.update({"Host": request.url.netloc.decode(), "User-Agent": "visual-depth"})
            if request.content:
                request.headers.update(
                    {"Content-Type": "application/json", "Content-Length": str(len(request.content))}
                )
        if self._key or "Authorization" not in request.headers:
            request.headers["Authorization"] = f"Bearer {self._key or 'none'}"

    def _note_routing(self, response: Any) -> None:
        self.is_routed |= any(name in response.headers for name in ROUTING_HEADERS)

    def complete(self, body: Mapping[str, Any], seconds: float) -> Any:
        """Returns the server's answer to a chat request, or raises a `Fault`."""
        waits = openai.Timeout(seconds, connect=CONNECT_SECONDS)
        try:
            answer: Any = self._client.post("/chat/completions", body=body, cast_to=object, options={"timeout": waits})
        except (openai.OpenAIError, ValueError) as error:
            raise self._fault(error) from None
        if not isinstance(answer, dict):
            raise Fault(self.endpoint, 200, self._without_key(str(answer)))
        first = next(iter(answer.get("choices") or ()), None)
        if said := answer.get("error") or (isinstance(first, dict) and first.get("error")):
            raise Fault.inside_a_success(self.endpoint, self._without_key(json.dumps(said)))
        self.is_routed |= "provider" in answer
        return answer

    def describe(self, source: str) -> Description:
        """Reads what the server lists. Many list nothing, or not all that they serve, so only a request can tell."""
        listed = self._get("/models").get("data") or ()
        models = {str(each.get("id")): each for each in listed if isinstance(each, dict)}
        found = next((each for each in models.values() if source in _names_of(each)), None)
        own = found or {"id": source}
        name, page = SOFTWARE.get(str(own.get("owned_by")), ("an OpenAI-compatible server", None))
        about = self._get(urljoin(self.endpoint, page)) if page else {}
        version = about.get("build_info") or about.get("version")
        weights = {key: own[key] for key in WEIGHTS if own.get(key)} or own["id"]
        if name == "Ollama":  # Elsewhere this date is that of the request, or of the server's start.
            weights = [weights, own.get("created")]
        setup = [own.get(key) for key in SETUP] + [about.get(key) for key in ("model_path", "chat_template")]
        software, others = f"{name} {version or 'of an unknown version'}", [] if found else list(models)
        return Description(software, digest_of(weights), digest_of([setup, version]), about.get("media_marker"), others)

    def is_alive(self) -> bool:
        """Says whether the server gives any answer at all."""
        try:
            self._get("/models", retries=0)
        except Fault as fault:
            return fault.status is not None
        return True

    def _get(self, path: str, retries: int = 2) -> dict[str, Any]:
        """Returns a JSON page of the server's, which is empty if the server lacks that page or withholds it."""
        client = self._client.with_options(timeout=ASKING_SECONDS, max_retries=retries)
        try:
            page = client.get(path, cast_to=object)
        except (openai.OpenAIError, ValueError) as error:
            fault = self._fault(error)
            # A page that is missing only for now would make the server seem another one.
            if isinstance(error, openai.APIConnectionError) or fault.is_busy:
                raise fault from None
            return {}
        return page if isinstance(page, dict) else {}

    def _fault(self, error: Exception) -> Fault:
        if isinstance(error, openai.APIStatusError):
            response = error.response
            return Fault(self.endpoint, error.status_code, self._without_key(response.text), response.headers)
        cause = error.__cause__ or error
        was_sent = "Connect" not in type(cause).__name__
        is_late = isinstance(error, openai.APITimeoutError) and was_sent
        return Fault(self.endpoint, None, self._without_key(str(cause)), was_sent=was_sent, is_late=is_late)

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "(the key)") if self._key else text


def _names_of(model: Mapping[str, Any]) -> list[str]:
    name = str(model.get("id"))
    return [name, name.removeprefix("models/"), name.removesuffix(":latest"), *(model.get("aliases") or ())]
