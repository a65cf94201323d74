"""A request's key in the reply store. It holds all that decides the reply but the model, which has its own."""

from visual_depth.methods.method import Method
from visual_depth.methods.own import sources_of
from visual_depth.methods.registry import as_entry
from visual_depth.spec.requests import Request
from visual_depth.store.parquet import digest_of


def key_of(request: Request) -> str:
    reference, adapter = request.reference and request.reference.content, request.adapter and request.adapter.digest
    method, strategy = _identity(request.method), repr(request.strategy)
    return digest_of([request.turn.content, method, strategy, reference, adapter, request.replica])


def _identity(method: Method) -> object:
    """A user's class may print itself as it likes, and may be edited under the same name."""
    sources = sources_of(method)
    return [as_entry(method), sources] if sources else repr(method)
