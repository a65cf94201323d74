"""The server backend, which sends a few requests at a time. A request that fails has that failure as its reply."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from visual_depth.backends.backend import UNCOUNTED_IMAGES, Disturbed, Timing, billed_tokens
from visual_depth.backends.cascade import timed_passes
from visual_depth.backends.server import probe, uploads, wire
from visual_depth.backends.server.client import Client
from visual_depth.backends.server.connection import Connection
from visual_depth.backends.server.faults import Fault
from visual_depth.backends.server.spending import Spending
from visual_depth.config.entries import Model
from visual_depth.config.files import checked
from visual_depth.config.servers import Prices
from visual_depth.errors import InputError
from visual_depth.families.family import OnServer
from visual_depth.families.flops import Bill, Trace
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Call, Method
from visual_depth.methods.on_server import base_call, call_for, calls_for
from visual_depth.methods.registry import runs_own_code
from visual_depth.methods.suits import check_suits
from visual_depth.requests import Failure, Greedy, Letter, Reply, Request
from visual_depth.store.identity import Identity

Result = TypeVar("Result")
# After so many seconds without a reply, a server is asked whether it is there. It may stay silent once.
QUIET_SECONDS, SILENCES = 10, 2
# A batch is stored as a file, so a reply waits so long for those that were in flight with it.
GATHER_SECONDS = 0.25
TIMING_ATTEMPTS = 3


class Server:
    """A served model, as `connect` returns it."""

    layers = 0

    def __init__(self, entry: Model, spent: Path | None = None, known: Mapping[str, Any] = {}) -> None:
        """Takes a model's entry, the file of what its budget has `spent`, and the `servers` of a fresh identity."""
        self._entry, self._base, self.in_flight = entry, base_call(entry), entry.in_flight
        self.spending, self._servers = Spending(entry.budget, spent), dict(known)
        self.on_progress: Callable[[float], object] = lambda done: None
        self._client, self._said = Client(entry, self.spending), set[object]()
        self._uploaded, self._cached_text = set[int](), dict[str, int]()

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
        self._servers = {
            name: probe.identified(self._client, call._replace(body=self._base.body), self._entry.revision)
            for name, call in distinct.items()
        }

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
        self, ask: Callable[[Request], Result], requests: list[Request]
    ) -> Iterator[dict[Request, Result]]:
        """Runs `ask` on the requests in threads, and yields the results in batches.

        After an error nothing more is sent, and what is in flight is still yielded, since it is paid for.
        """
        done, failed = SimpleQueue[tuple[Request, Result | None]](), list[BaseException]()
        waiting: dict[Request, Connection] = {}

        def attempt(request: Request) -> None:
            result = None
            try:
                if not failed:
                    waiting[request] = self._client.to(call_for(request.method, self._base))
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
        return self._sent(request)[0]

    def _sent(self, request: Request) -> tuple[Reply, bool]:
        """Returns a request's reply, and whether it came at the first attempt. It raises what must stop the run."""
        call, is_base = call_for(request.method, self._base), request.method in (Method(), Cut(0))
        server, blind = self._servers[call.server], "" if request.turn.images else ", with no image"
        where = f"{request.turn.name or 'a request'}, under {'base' if is_base else request.method.label}{blind}"
        images = uploads.images_of(request, uploads.formats_read_by(server["software"]))
        body = wire.body_of(request, call, images, server.get("refuses", ()))
        try:
            answer, attempts = self._client.send(call, body, images)
            reply, said = wire.reply_of(answer, request, self._bill(wire.usage_of(answer), call, images)), ""
        except Fault as fault:
            if not fault.failure or (is_base and images and fault.is_about_a_field) or not self._is_well(call, fault):
                raise InputError(f"{where}: {fault}") from None
            reply, attempts, said = wire.failed(fault.failure, self._bill(wire.Usage(0, 0), call, [])), 1, f": {fault}"
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if reply.failure and images:
            self._say_once((reply.failure, request.method), f"{where} failed ({reply.failure}){said}")
        elif request.needs_log_probabilities and not reply.log_probabilities:
            self._say_once(call.server, f"{call.server} gives no log-probabilities, so a cascade always asks again")
        return replace(reply, served_by=server["fingerprint"]), attempts == 1

    def _is_well(self, call: Call, fault: Fault) -> bool:
        """Says whether a fault is the request's own. An outage must not be stored as the outcome of every sample."""
        if fault.failure in (Failure.FILTERED, Failure.REJECTED):
            return True
        refused = self._servers[call.server].get("refuses", ())
        try:
            probe.ask(self._client, call._replace(body=self._base.body), refused, probe.LIMITS[0])
        except Fault as again:
            return again.failure is Failure.REJECTED
        return True

    def _say_once(self, topic: object, news: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logging.getLogger(__name__).warning("  %s", news)

    def _bill(self, usage: wire.Usage, call: Call, images: list[bytes]) -> Bill:
        """Returns a reply's bill. An image that is cached only because a study sent it before is billed as new."""
        if (keys := {hash((call.server, image)) for image in images}) and self._uploaded.isdisjoint(keys):
            self._cached_text[call.server] = usage.cached
        self._uploaded |= keys
        cached = min(usage.cached, self._cached_text.get(call.server, 0))
        return Bill(usage.prompt, usage.output, self._servers[call.server]["weights"], call.server, cached or None)

    def costs(self, trace: Trace, new_tokens: int) -> Mapping[str, float]:
        """Returns the tokens and the money by what the server really wrote, since that is what is paid for."""
        servers = [self._servers[str(bill.server)] for bill in trace.bills]
        found = billed_tokens(trace) | {UNCOUNTED_IMAGES: any("counts_no_image_tokens" in each for each in servers)}
        if not all(each["prices"] for each in servers):
            return found
        each = (
            Prices(**server["prices"]).of(bill.prompt_tokens, bill.output_tokens, bill.cached_tokens or 0)
            for server, bill in zip(servers, trace.bills, strict=True)
        )
        return found | {"money": sum(each)}

    def is_portable(self, method: Method) -> bool:
        return not runs_own_code(method)

    def time(self, request: Request, methods: Iterable[Method]) -> dict[Method, Timing]:
        return {each: timed_passes(self._time_pass, replace(request, method=each), self.layers) for each in methods}

    def time_under_load(self, requests: Sequence[Request], in_flight: int) -> dict[Request, Timing]:
        """Sends each request as another ends. The first and the last `in_flight` only build the load and hold it."""
        fresh, failed = [replace(each, turn=uploads.marked(each.turn)) for each in requests], list[Exception]()

        def one_pass(request: Request) -> Timing:  # A pause after a 429 is part of what a server can take.
            started = time.perf_counter()
            return Timing(self._sent(request)[0], 1000 * (time.perf_counter() - started))

        def whole(request: Request) -> Timing | None:
            try:
                return None if failed else timed_passes(one_pass, request, self.layers)
            except Exception as error:
                failed.append(error)
                return None

        with ThreadPool(in_flight) as pool:
            timings = list(zip(requests, pool.map(whole, fresh, chunksize=1), strict=True))
        if failed:
            raise failed[0]
        return {request: timing for request, timing in timings[in_flight:-in_flight] if timing}

    def _time_pass(self, request: Request) -> Timing:
        """Times a reply as the client sees it, with the client's work on the images, and past every cache."""

        def undisturbed(_: Request) -> Timing:
            for _attempt in range(TIMING_ATTEMPTS):  # A retry's pause is no part of a reply's time.
                fresh, started = replace(request, turn=uploads.marked(request.turn)), time.perf_counter()
                reply, is_at_once = self._sent(fresh)
                if is_at_once:
                    return Timing(reply, 1000 * (time.perf_counter() - started))
            raise Disturbed("the server kept failing while it was timed")

        (batch,) = self._in_parallel(undisturbed, [request])
        return batch[request]


def connect(endpoint: str, model: str, **keys: Any) -> Server:
    """Returns a backend for `compare`: the `model` that an OpenAI-compatible server has at `endpoint`.

    The other `keys` are those of a config's served model, such as `api_key_env`, `in_flight` and `budget`.
    """
    return Server(checked(Model, {"name": "served", "source": model, "endpoint": endpoint, **keys}, "connect"))
