"""An export's setting and base as one backend, which answers as it would where it is deployed."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from visual_depth.backends.backend import Backend, Disturbed, Timing
from visual_depth.export.exported import model_of, server_of
from visual_depth.families.flops import Trace
from visual_depth.machine import hardware
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Call, Method
from visual_depth.methods.on_server import calls_for
from visual_depth.methods.suits import ANY_DEPTH
from visual_depth.requests import Reply, Request
from visual_depth.store.identity import Identity

WATCHING_SECONDS = 0.02
LOOPBACK = re.compile(r"localhost|127\..*|::1")
BASE = Method()


class Measured(NamedTuple):
    """One timed reply, with the most bytes that were in use meanwhile, or 0 where that cannot be seen."""

    timing: Timing
    memory: int


class Deployed:
    """A backend for the evaluation loop. Every reply is timed as it is given, so timing it later costs nothing."""

    place: str
    """What runs it and on what, in words."""

    def __init__(self, base: Backend) -> None:
        self._base, self.on_progress, self.in_flight = base, base.on_progress, base.in_flight
        self.measured: dict[Method, list[Measured]] = defaultdict(list)
        """Each pass that the loop asked for, by its setting."""
        self.memory_under_load: dict[Method, int] = defaultdict(int)
        self._unused: dict[Request, Timing] = {}

    @property
    def layers(self) -> int:
        return self._base.layers

    @property
    def identity(self) -> Identity:
        return self._base.identity

    def prepare(self, methods: Iterable[Method]) -> None:
        """Does nothing, since the one setting was checked when it was loaded."""

    def costs(self, trace: Trace, new_tokens: int) -> Mapping[str, float]:
        return self._base.costs(trace, new_tokens)

    def is_portable(self, method: Method) -> bool:
        return False

    def answer(self, requests: Iterable[Request]) -> Iterator[dict[Request, Reply]]:
        for request in requests:
            plain = self._plain(request)
            measured = self._measure(plain)
            self.measured[plain.method] += [measured] * (not plain.replica)
            self._unused[plain] = measured.timing
            self.on_progress(1)
            yield {request: measured.timing.reply}

    def time(self, request: Request, methods: Iterable[Method]) -> dict[Method, Timing]:
        asked = {method: self._plain(replace(request, method=method)) for method in methods}
        if all(each in self._unused for each in asked.values()):
            timings = {method: self._unused.pop(each) for method, each in asked.items()}
        else:
            timings = {method: self._measure(each).timing for method, each in asked.items()}
        if len({each.threads for each in timings.values()}) > 1:
            raise Disturbed("other work left the two sides different numbers of threads")
        return timings

    def comparable(self, method: Method) -> list[Measured]:
        """Returns a setting's passes on the number of threads that most of all passes had, if it has any."""
        usual = mode(each.timing.threads for own in self.measured.values() for each in own)
        return [each for each in self.measured[method] if each.timing.threads == usual] or self.measured[method]

    def time_under_load(self, requests: Sequence[Request], in_flight: int) -> dict[Request, Timing]:
        setting = self._plain(requests[0]).method
        with self._running(setting) as (backend, method), _peak(self._bytes_in_use(setting)) as memory:
            asked = {replace(self._plain(each), method=method): each for each in requests}
            timings = backend.time_under_load(list(asked), in_flight)
        self.memory_under_load[setting] = max(self.memory_under_load[setting], *memory)
        return {asked[request]: timing for request, timing in timings.items()}

    def _plain(self, request: Request) -> Request:
        """Returns a request as production sends it, with no comparison of first tokens."""
        return replace(request, method=BASE if request.method == Cut(self.layers) else request.method, reference=None)

    def _measure(self, request: Request) -> Measured:
        setting = request.method
        with self._running(setting) as (backend, method), _peak(self._bytes_in_use(setting)) as memory:
            (timing,) = backend.time(request, [method]).values()
        trace = timing.reply.trace
        if method != setting and trace and trace.bill:  # It runs otherwise, though its tokens may be base's.
            trace = replace(trace, bill=replace(trace.bill, ran=setting.label))
            timing = replace(timing, reply=replace(timing.reply, trace=trace))
        return Measured(timing, max(memory))

    @contextmanager
    def _running(self, setting: Method) -> Iterator[tuple[Backend, Method]]:
        """Yields the backend that runs a setting where it is deployed, and the method to ask it for."""
        yield self._base, setting

    def _bytes_in_use(self, setting: Method) -> Callable[[], int]:
        """Returns a function that measures the memory of whatever runs a setting, as 0 if that cannot be seen."""
        raise NotImplementedError


class OnServers(Deployed):
    """The export of a served model, whose requests go past the servers' caches."""

    def __init__(self, record: Mapping[str, Any], method: Method, keys: Mapping[str, str], in_flight: int) -> None:
        self._call, self._listening_at = Call(record["endpoint"], record["source"]), cache(_listening_at)
        prices = record["servers"].get(self._call.server, {}).get("prices")
        super().__init__(server := server_of(record, method, keys, in_flight=in_flight, prices=prices))
        server.prepare([method])
        software = (f"{name}: {each['software']}" for name, each in server.identity["servers"].items())
        self.place = f"{'; '.join(software)}. The client: {hardware()}"

    def _bytes_in_use(self, setting: Method) -> Callable[[], int]:
        servers = [self._listening_at(call.endpoint) for call in calls_for(setting, self._call)]
        return partial(resident_bytes, with_children(filter(None, servers)) if all(servers) else ())


class InProcess(Deployed):
    """The export of a local model: on the stock model if `apply` can put it there, and otherwise in our runtime."""

    def __init__(
        self, folder: Path, record: Mapping[str, Any], method: Method, source: str | None, device: str
    ) -> None:
        from visual_depth.backends.stock.whole import StockModel
        from visual_depth.export.applying import why_not_applicable

        has_adapter = (folder / "adapter_config.json").exists()
        self._applies = not has_adapter and not record.get("cut") and not why_not_applicable(method, ANY_DEPTH)
        self._own = model_of(folder, record, source, device, _as=StockModel if self._applies else None)
        self._own.prepare([] if self._applies else [method])
        # An adapter is merged into the weights, so base needs weights of its own.
        super().__init__(model_of(folder, record, source, device, with_adapter=False) if has_adapter else self._own)
        runtime, ran_as = "plain transformers" if self._applies else "visual-depth's runtime", self._own.loaded_as
        self.place = f"{runtime}, {ran_as['dtype']} on {ran_as['device']}. The machine: {hardware()}"

    @contextmanager
    def _running(self, setting: Method) -> Iterator[tuple[Backend, Method]]:
        from visual_depth.export.applying import apply

        model: Any = self._base if setting == BASE else self._own
        undo = apply(model.model, model.processor, setting) if self._applies and setting != BASE else None
        try:
            yield model, BASE if undo else setting
        except Disturbed:
            raise Disturbed("other work keeps this machine too busy to time the export; try when it is idle") from None
        finally:
            if undo:
                undo()

    def _bytes_in_use(self, setting: Method) -> Callable[[], int]:
        import torch

        gpus = range(torch.cuda.device_count() if self._own.model.device.type == "cuda" else 0)
        return lambda: sum(map(torch.cuda.memory_allocated, gpus)) or resident_bytes([psutil.Process()])


def with_children(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Returns the processes with all their descendants, in which servers such as Ollama and vLLM run the model."""
    found = set(processes)
    with suppress(psutil.Error):
        found |= {child for each in found for child in each.children(recursive=True)}
    return found


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    total = 0
    for each in processes:
        with suppress(psutil.Error):  # It may have ended.
            total += each.memory_info().rss
    return total


def _listening_at(endpoint: str) -> psutil.Process | None:
    """Returns the server's process, if it is on this machine."""
    address = urlsplit(endpoint)
    with suppress(psutil.Error):
        for each in psutil.net_connections("tcp") if LOOPBACK.fullmatch(address.hostname or "") else ():
            if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == address.port and each.pid:
                return psutil.Process(each.pid)
    return None


@contextmanager
def _peak(bytes_in_use: Callable[[], int]) -> Iterator[list[int]]:
    seen, done = [bytes_in_use()], threading.Event()

    def watch() -> None:
        while not done.wait(WATCHING_SECONDS):
            seen[0] = max(seen[0], bytes_in_use())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield seen
    finally:
        done.set()
