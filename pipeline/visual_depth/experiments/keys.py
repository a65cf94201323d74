"""A request's key in the reply store. It holds all that decides the reply but the model, which has its own."""

from visual_depth.spec.requests import Request
from visual_depth.store.parquet import digest_of


def key_of(request: Request) -> str:
    reference, adapter = request.reference and request.reference.content, request.adapter and request.adapter.digest
    method, strategy = repr(request.method), repr(request.strategy)
    return digest_of([request.turn.content, method, strategy, reference, adapter, request.replica])
