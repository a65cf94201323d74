"""What it means when a server gives no reply: wait and ask again, count it against the sample, or stop the run."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Self

from visual_depth.errors import InputError
from visual_depth.requests import Failure

SHOWN_CHARACTERS = 300
# How often a request is sent. The pauses add up to about 15 s, and for a rate limit to several minutes.
ATTEMPTS, ATTEMPTS_IF_LIMITED, ATTEMPTS_IF_LATE = 6, 12, 3
FIRST_PAUSE, LONGEST_PAUSE, LONGEST_WAIT = 0.5, 30, 120
# Gemini has "retryDelay": "37s", and others a sentence.
WAIT_IN_BODY = re.compile(
    r"""(?:retry_?(?:delay|after)\w*\W+|(?:retry|try again) (?:in|after) )(?:(\d+)m(?=\d))?(\d+(?:\.\d+)?) ?(ms)?""",
    re.IGNORECASE,
)
STATUS_IN_BODY = re.compile(r'"(?:code|status|status_code)": "?([45]\d\d)\b')
LIMITED = re.compile(r"rate.?limit|too many requests|resource.exhausted", re.IGNORECASE)
FILTERED = re.compile(r"content.?(?:filter|policy|management)|safety system|moderation|data_inspection", re.IGNORECASE)
UNSUPPORTED = re.compile(
    r"unsupported.(?:param|value|field)|(?:unknown|unrecogni[sz]ed) (?:\w+ )?(?:param|field|arg|name)|extra inputs"
    r"|not support|requires --",
    re.IGNORECASE,
)
HINTS = {
    401: "Check the variable that `api_key_env` names",
    403: "Check the variable that `api_key_env` names",
    404: "Check the `source`, and that the endpoint ends as the server wants, usually in /v1",
}
DROP_THE_FIELD = "To leave a field out, give the model `body: {FIELD: null}`, or a log `drop_fields: [FIELD]`"


class Fault(InputError):
    """An attempt that brought no reply. Its `status` is None if the server gave no answer at all."""

    def __init__(
        self,
        endpoint: str,
        status: int | None,
        said: str,
        headers: Mapping[str, str] = {},
        was_sent: bool = True,
        is_late: bool = False,
    ) -> None:
        self.status, self.said, self.is_late, self._headers, self._was_sent = status, said, is_late, headers, was_sent
        shown = " ".join(said.split())[:SHOWN_CHARACTERS]
        if is_late:
            cause = "did not answer in time. If it is only slow, raise `timeout` or lower `in_flight`"
        elif status is None:
            cause = f"gave no answer: {shown}"
        else:
            hint = DROP_THE_FIELD if self.is_about_a_field else HINTS.get(status)
            cause = ". ".join(filter(None, [f"answered {status}: {shown}", hint]))
        super().__init__(f"the server at {endpoint} {cause}")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return InputError, (str(self),)

    @classmethod
    def inside_a_success(cls, endpoint: str, said: str) -> Self:
        """Returns the fault of an error that came with status 200, as proxies send them."""
        named = STATUS_IN_BODY.search(said)
        return cls(endpoint, int(named[1]) if named else 429 if LIMITED.search(said) else 500, said)

    @property
    def is_busy(self) -> bool:
        return self.status in (408, 409, 429, 502, 503, 504, 529)

    @property
    def is_about_a_field(self) -> bool:
        """Whether the server objects to a field, as it then would in every request."""
        return self.status in (400, 422) and bool(UNSUPPORTED.search(self.said))

    @property
    def may_be_billed(self) -> bool:
        """Whether the model may have run."""
        return self._was_sent and self.status in (None, 200, 408, 500, 502, 504, 524)

    @property
    def failure(self) -> Failure | None:
        """The outcome of the request if no attempt does better, or None if the fault is no request's own."""
        if self.status not in (None, 401, 429) and FILTERED.search(self.said):
            return Failure.FILTERED
        if self.status in (400, 413, 415, 422):
            return Failure.REJECTED
        if self.is_late or self.status in (504, 524):
            return Failure.TIMED_OUT
        return Failure.BROKE_OFF if self.status == 500 else None

    def pause(self, attempts: int) -> float | None:
        """Returns the seconds to wait after so many attempts, or None if there is to be no other."""
        is_passing = self.status is None or self.is_busy or self.status >= 500
        most = ATTEMPTS_IF_LATE if self.is_late else ATTEMPTS_IF_LIMITED if self.status == 429 else ATTEMPTS
        if not is_passing or attempts >= most or self.failure is Failure.FILTERED or "insufficient_quota" in self.said:
            return None
        if (asked := self._asked_wait()) is None:
            return min(FIRST_PAUSE * 2 ** (attempts - 1), LONGEST_PAUSE)
        return max(asked, 0) if asked <= LONGEST_WAIT else None

    def _asked_wait(self) -> float | None:
        for name, scale in (("retry-after-ms", 1000), ("retry-after", 1)):
            with suppress(KeyError, ValueError):
                return float(self._headers[name]) / scale
        with suppress(KeyError, ValueError):
            return parsedate_to_datetime(self._headers["retry-after"]).timestamp() - time.time()
        if not (found := WAIT_IN_BODY.search(self.said)):
            return None
        return 60 * int(found[1] or 0) + float(found[2]) / (1000 if found[3] else 1)
