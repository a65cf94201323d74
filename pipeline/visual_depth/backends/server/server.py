"""The server backend, which sends a few requests at a time, and fingerprints what each server serves."""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from io import BytesIO
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from PIL import Image

from visual_depth.backends.backend import Disturbed, Timing, billed_tokens
from visual_depth.backends.cascade import timed_passes
from visual_depth.backends.server import wire
from visual_depth.backends.server.connection import Connection
from visual_depth.backends.server.spending import Spending
from visual_depth.config.entries import Model
from visual_depth.config.files import checked
from visual_depth.config.servers import Prices
from visual_depth.data.images import pattern
from visual_depth.errors import InputError
from visual_depth.families.family import OnServer
from visual_depth.families.flops import Bill, Trace
from visual_depth.files import atomic, cache_folder, digest_of
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Call, Method
from visual_depth.methods.on_server import base_call, call_for, calls_for
from visual_depth.methods.registry import runs_own_code
from visual_depth.methods.suits import check_suits
from visual_depth.requests import Greedy, Letter, Reply, Request, Turn
from visual_depth.store.identity import Identity

Result = TypeVar("Result")
# After so many seconds without a reply, a server is asked whether it is there. It may stay silent once.
QUIET_SECONDS, SILENCES = 10, 2
# A batch is stored as a file, so a reply waits so long for those that were in flight with it.
GATHER_SECONDS = 0.25
# A server's replies may vary, so an empty one is asked for again.
ATTEMPTS = 3
# Flat, so that it costs little, and wide, so that a limit on images shows in its tokens.
PROBE_SIZE = (2048, 256)
# The most that a chat template adds.
TEMPLATE_TOKENS = 100


class Server:
    """A served model, as `connect` returns it."""

    layers = 0

    def __init__(self, entry: Model, spent: Path | None = None, known: Mapping[str, Any] = {}) -> None:
        """Takes a model's entry, the file of what its budget has `spent`, and the `servers` of a fresh identity."""
        self._entry, self._base = entry, base_call(entry)
        self.spending, self._servers = Spending(entry.budget, spent), dict(known)
        self.on_progress: Callable[[float], object] = lambda done: None
        self._slots = threading.Semaphore(entry.in_flight)
        self._connection = cache(partial(Connection, timeout=entry.timeout, on_retry=self.spending.count_retry))
        self._warned = False

    def prepare(self, methods: Iterable[Method]) -> None:
        calls = [self._base]
        for method in methods:
            check_suits(method, OnServer(), self.layers)
            calls += calls_for(method, self._base)
        self.identify(calls)

    def identify(self, calls: Iterable[Call]) -> None:
        """Asks the server of each call what it serves today."""
        distinct: dict[str, Call] = {}
        for call in calls:
            if distinct.setdefault(call.server, call).prices != call.prices:
                raise InputError(f"{call.server} is given different `prices`")
            if self._entry.budget and self._entry.budget.money and not call.prices:
                raise InputError(f"a budget in `money` needs the `prices` of {call.server}")
        self._servers = {name: self._identified(call._replace(body=self._base.body)) for name, call in distinct.items()}

    def _identified(self, call: Call) -> dict[str, Any]:
        """Fingerprints a server.

        Its listing shows no projector or limit on images, so it also counts a probe's tokens.
        """
        about = self._to(call).describe(call.source)
        listed = [call.server, about.weights, about.setup, call.body, self._entry.revision]
        memo = cache_folder() / f"probe-{digest_of([listed, about.process])}.json"
        if about.process and memo.exists():
            probed = json.loads(memo.read_bytes())
        else:
            probe = Request(Turn((pattern(*PROBE_SIZE),), "Describe the image."), Method(), Greedy(1))
            (batch,) = self._in_parallel(lambda each: self._send(each, call)[0], [probe], call)
            answer = batch[probe]
            probed = [answer.get("model"), wire.usage_of(answer)[0]]
            if about.process:
                with suppress(OSError), atomic(memo) as draft:  # A read-only home only costs a request.
                    draft.write_text(json.dumps(probed))
        known = {"software": about.software, "weights": about.weights, "prices": call.prices and dict(call.prices)}
        return known | {"fingerprint": digest_of([listed, probed])}

    @property
    def identity(self) -> Identity:
        own = self._servers[self._base.server]
        entry = self._entry.model_dump(include={"source", "revision", "endpoint", "api_key_env", "body"})
        arithmetic = {"processor": {}, "dtype": "auto", "device": "auto"}
        return (
            entry
            | arithmetic
            | {"fingerprint": own["fingerprint"], "software": own["software"], "servers": self._servers}
        )

    def answer(self, requests: Iterable[Request]) -> Iterator[dict[Request, Reply]]:
        for batch in self._in_parallel(self._reply, list(dict.fromkeys(requests))):
            self.on_progress(len(batch))
            yield batch

    def _in_parallel(
        self, ask: Callable[[Request], Result], requests: list[Request], base: Call | None = None
    ) -> Iterator[dict[Request, Result]]:
        """Runs `ask` on the requests in threads, and yields the results in batches.

        After a failure nothing more is sent, and what is in flight is still yielded, since it is paid for.
        """
        done, failed = SimpleQueue[tuple[Request, Result | None]](), list[BaseException]()
        waiting: dict[Request, Connection] = {}

        def attempt(request: Request) -> None:
            result = None
            try:
                if not failed:
                    waiting[request] = self._to(call_for(request.method, base or self._base))
                    result = ask(request)
            except Exception as error:
                failed.append(error)
            waiting.pop(request, None)
            done.put((request, result))

        # Its threads do not keep the process alive. The spare ones prepare the next images.
        with ThreadPool(max(1, min(len(requests), self._entry.in_flight + max(1, self._entry.in_flight // 4)))) as pool:
            pool.map_async(attempt, requests, chunksize=1)
            left, silences = len(requests), 0
            while left:
                try:
                    finished = [done.get(timeout=QUIET_SECONDS)]
                except Empty:
                    silent = (
                        []
                        if self._entry.timeout
                        else [each for each in set(waiting.copy().values()) if not each.is_alive()]
                    )
                    if (silences := (silences + 1) * bool(silent)) == SILENCES:
                        failed.append(
                            InputError(
                                f"the server at {silent[0].endpoint} has stopped answering. "
                                "If it is only busy, give the model a `timeout`"
                            )
                        )
                        break
                    continue
                until = time.monotonic() + GATHER_SECONDS
                with suppress(Empty):
                    while len(finished) < min(left, self._entry.in_flight) or not done.empty():
                        finished.append(done.get(timeout=max(0, until - time.monotonic())))
                left, silences = left - len(finished), 0
                if batch := {request: result for request, result in finished if result is not None}:
                    yield batch
        if failed:
            raise failed[0]

    def _reply(self, request: Request) -> Reply:
        if request.adapter or type(request.strategy) not in (Greedy, Letter):
            raise InputError("a server gives only greedy replies here")
        call, attempts = call_for(request.method, self._base), ATTEMPTS
        while True:
            try:
                return self._read(self._send(request, call)[0], request, call)
            except InputError as error:
                if not isinstance(error, wire.BadReply) or not (attempts := attempts - 1):
                    setting = "base" if request.method in (Method(), Cut(0)) else request.method.label
                    blind = "" if request.turn.images else ", with no image"
                    raise InputError(f"{request.turn.name or 'a request'}, under {setting}{blind}: {error}") from None

    def _read(self, answer: Any, request: Request, call: Call) -> Reply:
        server = self._servers[call.server]
        reply = wire.reply_of(answer, request, Bill(*wire.usage_of(answer), server["weights"], call.server))
        if not reply.log_probabilities and not self._warned:
            self._warned = True
            logging.getLogger(__name__).warning(
                "%s gives no log-probabilities, so a cascade always asks again", call.server
            )
        return replace(reply, served_by=server["fingerprint"])

    def _send(self, request: Request, call: Call) -> tuple[Any, bool]:
        images, prices = wire.images_of(request), call.prices and Prices(**call.prices)
        body = wire.body_of(request, call, images)
        text = sum(len(part.encode()) for _, parts in request.turn.chat for part in parts if part)
        pixels = [width * height for width, height in (Image.open(BytesIO(each)).size for each in images)]
        with self._slots:
            reserved, used = (
                self.spending.reserve(text + TEMPLATE_TOKENS, pixels, wire.longest(request), prices or None),
                None,
            )
            try:
                answer, at_once = self._to(call).complete(body)
                used = wire.usage_of(answer)
            finally:
                self.spending.settle(reserved, used, len(images), prices or None)
        return answer, at_once

    def _to(self, call: Call) -> Connection:
        return self._connection(call.endpoint, call.api_key_env)

    def costs(self, trace: Trace, new_tokens: int) -> Mapping[str, float]:
        """Returns the tokens and the money by what the server really wrote, since that is what is paid for."""
        prices = [self._servers[str(bill.server)]["prices"] for bill in trace.bills]
        if not all(prices):
            return billed_tokens(trace)
        each = (
            Prices(**own).of(bill.prompt_tokens, bill.output_tokens)
            for own, bill in zip(prices, trace.bills, strict=True)
        )
        return billed_tokens(trace) | {"money": sum(each)}

    def is_portable(self, method: Method) -> bool:
        return not runs_own_code(method)

    def time(self, request: Request, methods: Iterable[Method]) -> dict[Method, Timing]:
        return {each: timed_passes(self._time_pass, replace(request, method=each), self.layers) for each in methods}

    def _time_pass(self, request: Request) -> Timing:
        answer, milliseconds = self._timed(request)
        return Timing(self._read(answer, request, call_for(request.method, self._base)), milliseconds)

    def _timed(self, request: Request) -> tuple[Any, float]:
        """Returns an answer and its milliseconds as the client sees them, with its work on the images, past every
        cache.
        """

        def undisturbed(_: Request) -> tuple[Any, float]:
            for _attempt in range(ATTEMPTS):  # A retry's pause is no part of a reply's time.
                fresh, started = replace(request, turn=wire.marked(request.turn)), time.perf_counter()
                answer, at_once = self._send(fresh, call_for(request.method, self._base))
                if at_once:
                    return answer, 1000 * (time.perf_counter() - started)
            raise Disturbed("the server kept failing while it was timed")

        (batch,) = self._in_parallel(undisturbed, [request])
        return batch[request]


def connect(endpoint: str, model: str, **keys: Any) -> Server:
    """Returns a backend for `compare`: the `model` that an OpenAI-compatible server has at `endpoint`.

    The other `keys` are those of a config's served model, such as `api_key_env`, `in_flight` and `budget`.
    """
    return Server(checked(Model, {"name": "served", "source": model, "endpoint": endpoint, **keys}, "connect"))
