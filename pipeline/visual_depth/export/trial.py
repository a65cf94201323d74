"""An export's setting and base, each ready to answer one request at a time as it would where it is deployed."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import psutil

from visual_depth.backends.cascade import answered
from visual_depth.export.exported import model_of, server_of
from visual_depth.machine import hardware
from visual_depth.methods.method import Call, Method
from visual_depth.methods.on_server import calls_for
from visual_depth.methods.suits import ANY_DEPTH
from visual_depth.requests import Reply, Request

WATCHING_SECONDS = 0.02
LOOPBACK = re.compile(r"localhost|127\..*|::1")


class Measured(NamedTuple):
    reply: Reply
    seconds: float
    memory: int | None
    """The most bytes that were in use meanwhile, where that can be seen."""


class Trial(Protocol):
    place: str
    """In words: what runs it, and on what."""

    def measure(self, request: Request) -> Measured: ...


class OnServers:
    def __init__(self, record: Mapping[str, Any], method: Method) -> None:
        self._server, self._base = server_of(record), Call(record["endpoint"], record["source"])
        self._server.prepare([method])
        software = (f"{name}: {each['software']}" for name, each in self._server.identity["servers"].items())
        self.place = f"{'; '.join(software)}. The client: {hardware()}"

    def measure(self, request: Request) -> Measured:
        spent = []

        def timed(requests: list[Request]) -> Iterator[dict[Request, Reply]]:
            for each in requests:
                reply, milliseconds = self._server.timed_reply(each)
                spent.append(milliseconds / 1000)
                yield {each: reply}

        processes = {_listening_at(call.endpoint) for call in calls_for(request.method, self._base)}
        with _peak(lambda: sum(each.memory_info().rss for each in processes if each)) as memory:
            (reply,) = answered(timed, [request], 0)
        return Measured(reply, sum(spent), None if None in processes else max(memory))


class InProcess:
    """On the stock model if `apply` can put the setting there, and otherwise in our runtime."""

    def __init__(
        self, folder: Path, record: Mapping[str, Any], method: Method, source: str | None, device: str
    ) -> None:
        from visual_depth.backends.stock.whole import StockModel
        from visual_depth.export.applying import why_not_applicable

        has_adapter = (folder / "adapter_config.json").exists()
        self._applies = not has_adapter and not record.get("cut") and not why_not_applicable(method, ANY_DEPTH)
        self._own = model_of(folder, record, source, device, _as=StockModel if self._applies else None)
        # An adapter is merged into the weights, so base needs weights of its own.
        self._base = model_of(folder, record, source, device, with_adapter=False) if has_adapter else self._own
        runtime, ran_as = "plain transformers" if self._applies else "visual-depth's runtime", self._own.loaded_as
        self.place = f"{runtime}, {ran_as['dtype']} on {ran_as['device']}. The machine: {hardware()}"

    def measure(self, request: Request) -> Measured:
        import torch

        from visual_depth.export.applying import apply

        is_base = request.method == Method()
        model, undo = self._base if is_base else self._own, None
        if self._applies and not is_base:
            undo, request = apply(model.model, model.processor, request.method), replace(request, method=Method())
        gpus = range(torch.cuda.device_count() if model.model.device.type == "cuda" else 0)
        with _peak(lambda: sum(map(torch.cuda.memory_allocated, gpus)) or psutil.Process().memory_info().rss) as memory:
            started = time.perf_counter()
            (reply,) = answered(model.answer, [request], model.layers)
            seconds = time.perf_counter() - started
        if undo:
            undo()
        return Measured(reply, seconds, max(memory))


def _listening_at(endpoint: str) -> psutil.Process | None:
    """The server's process, if it is on this machine."""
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
