"""An export's setting and base as one backend, which answers one request at a time as it would where it is deployed."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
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
    """One timed reply, with the most bytes that were in use meanwhile, where that can be seen."""

    timing: Timing
    memory: int | None


class Deployed:
    """A backend for the evaluation loop. Every reply is timed as it is given, so timing it later costs nothing."""

    place: str
    """What runs it and on what, in words."""

    def __init__(self, base: Backend) -> None:
        self._base, self.on_progress = base, base.on_progress
        self.measured: dict[Method, list[Measured]] = defaultdict(list)
        """Each pass that the loop asked for, by its setting."""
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
            self.measured[plain.method].append(measured := self._measure(plain))
            self._unused[plain] = measured.timing
            self.on_progress(1)
            yield {request: measured.timing.reply}

    def time(self, request: Request, methods: Iterable[Method]) -> dict[Method, Timing]:
        asked = {method: self._plain(replace(request, method=method)) for method in methods}
        if all(each in self._unused for each in asked.values()):
            return {method: self._unused.pop(each) for method, each in asked.items()}
        return {method: self._measure(each).timing for method, each in asked.items()}

    def _plain(self, request: Request) -> Request:
        """Returns a request as production sends it, with no comparison of first tokens."""
        return replace(request, method=BASE if request.method == Cut(self.layers) else request.method, reference=None)

    def _measure(self, request: Request) -> Measured:
        raise NotImplementedError


class OnServers(Deployed):
    """The export of a served model, whose requests go past the servers' caches."""

    def __init__(self, record: Mapping[str, Any], method: Method, keys: Mapping[str, str]) -> None:
        super().__init__(server := server_of(record, method, keys))
        server.prepare([method])
        self._call = Call(record["endpoint"], record["source"])
        software = (f"{name}: {each['software']}" for name, each in server.identity["servers"].items())
        self.place = f"{'; '.join(software)}. The client: {hardware()}"

    def _measure(self, request: Request) -> Measured:
        processes = {_listening_at(call.endpoint) for call in calls_for(request.method, self._call)}
        with _peak(lambda: sum(each.memory_info().rss for each in processes if each)) as memory:
            (timing,) = self._base.time(request, [request.method]).values()
        return Measured(timing, None if None in processes else max(memory))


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

    def _measure(self, request: Request) -> Measured:
        import torch

        from visual_depth.export.applying import apply

        is_base, setting = request.method == BASE, request.method
        model: Any = self._base if is_base else self._own
        undo = apply(model.model, model.processor, setting) if self._applies and not is_base else None
        gpus = range(torch.cuda.device_count() if model.model.device.type == "cuda" else 0)
        try:
            with _peak(
                lambda: sum(map(torch.cuda.memory_allocated, gpus)) or psutil.Process().memory_info().rss
            ) as memory:
                (timing,) = model.time(request, [BASE if undo else setting]).values()
        except Disturbed:
            raise Disturbed(
                "other work keeps this machine too busy to time the export; verify it when it is idle"
            ) from None
        finally:
            if undo:
                undo()
        if undo and (trace := timing.reply.trace) and trace.bill:  # It runs otherwise, though its tokens may be base's.
            timing = replace(
                timing, reply=replace(timing.reply, trace=replace(trace, bill=replace(trace.bill, ran=setting.label)))
            )
        return Measured(timing, max(memory))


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
        with suppress(psutil.Error):
            while not done.wait(WATCHING_SECONDS):
                seen[0] = max(seen[0], bytes_in_use())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield seen
    finally:
        done.set()
