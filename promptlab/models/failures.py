"""What a provider's error means: wait, go on without a default of ours, miss one case, or stop the run."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from promptlab.errors import PromptlabError
from promptlab.inputs.settings import Model
from promptlab.models.request import UNKNOWN_COST, CallError, Request, provider
from promptlab.models.responses import read_usage
from promptlab.redaction import encodable, redact_error

LONGEST_WAIT = 600
LOGINS = {
    "vertex_ai": "Log in with `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
    "bedrock": "Log in with `aws sso login`, or set AWS_PROFILE or AWS_BEARER_TOKEN_BEDROCK",
    "azure": "Check AZURE_API_KEY, AZURE_AD_TOKEN or the service principal's login",
}

_CASE_FAULT = re.compile(
    r"context.?(length|window|size)|too long|content.?(policy|filter|management)|moderation|flagged"
    r"|request blocked|blocked by.{0,20}guardrail|data.?inspection.?failed",
    re.I,
)
# OpenAI's 429 for one request that is larger than the whole limit per minute.
_NEVER_FITS = re.compile(r"request too large for", re.I)
_NO_CREDIT = re.compile(
    r"insufficient.?quota|credit.balance|no credits|billing.?hard|budget.{0,12}exceeded|arrearage"
    r"|API usage limit|spend(ing)?.?(limit|cap)|key limit exceeded",
    re.I,
)
_QUOTA = re.compile(r"exceeded your current quota|quota.{0,12}exhausted|free (tier|allocated quota)\b", re.I)
_DAILY = re.compile(r"per.?day", re.I)
# DashScope words its limit per minute as OpenAI words an empty account. Only its link or its code differs.
_THROTTLED = re.compile(r"#token-limit|(?<!free )allocated quota exceeded|per.?minute", re.I)
_BAD_KEY = re.compile(r"api.?key.{0,3}(expired|not valid|invalid)|incorrect api key", re.I)
_NO_LOGIN = re.compile(r"Credential|RefreshError|ClientAuthentication|SSO|TokenRetrieval|ProfileNotFound")
_REFUSED = re.compile(
    r"support|not allowed|not permitted|unknown|unrecogni[sz]ed|invalid|(must|should) be|may only|deprecated",
    re.I,
)
_NAMED_AS = {
    "response_format": r"response.?format|json.?(schema|mode)|structured.?output|grammar|response.?schema"
}
_WAIT_IN_BODY = re.compile(r"(?:retryDelay\W+|(?:try again|retry) in )((?:\d+(?:\.\d+)?(?:ms|[hms]))+)\b")
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}


def read_exception(error: BaseException, request: Request) -> Exception:
    """The libraries reword an error and change its status, so look under it for what the server sent."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    names = [type(cause).__name__ for cause in causes]
    if "HTTPStatusError" in names:
        response: Any = vars(causes[names.index("HTTPStatusError")])["response"]
        return read_failure(response.status_code, response.text, response.headers, request)
    if any(isinstance(cause, ImportError) for cause in causes):
        return _fatal(_said(request, "cannot be used", str(error)), "Install what it needs")
    if any(map(_NO_LOGIN.search, names)):
        return _fatal(_said(request, "has no login", str(error)), _login(request.model))
    status = getattr(error, "status_code", 500)
    # litellm reports a connection that failed as the server's 500.
    if status != 500:
        return read_failure(status, str(error), {}, request)
    unsent = any("Connector" in name or name == "ConnectError" for name in names)
    said = _said(request, "could not be reached", f"{error} {error.__cause__ or ''}")
    return CallError(said, "transient", billed=None if unsent else UNKNOWN_COST)


def read_failure(status: int, body: str, headers: Mapping[str, str], request: Request) -> Exception:
    found = decoded(body)
    text = " ".join(dict.fromkeys(_texts(found)))
    said = _said(request, f"answered {status}", text)
    headers = {name.lower(): value for name, value in headers.items()}
    wait = _retry_after(body, headers)
    # This goes first, since such an error can quote the case, and a case can say anything.
    if (status in (400, 403, 413, 422) and _CASE_FAULT.search(text)) or _NEVER_FITS.search(text):
        return CallError(said)
    if status == 429 and _DAILY.search(text):
        return _fatal(said, "The day's quota is used up. Wait for it, or raise it with the provider")
    passing = (status == 402 and wait is not None) or (status == 429 and _THROTTLED.search(text))
    if not passing and (status == 402 or _NO_CREDIT.search(text) or (_QUOTA.search(text) and wait is None)):
        return _fatal(said, "Add credit or raise the quota with the provider")
    if status in (402, 429):
        wait = _until_reset(headers) if wait is None else wait
        if wait is not None and wait > LONGEST_WAIT:
            return _fatal(said, f"It asks for a wait of {wait:.0f} s. Wait")
        return CallError(said, "rate_limit", wait)
    if status in (401, 403) or _BAD_KEY.search(text):
        return _fatal(said, _login(request.model))
    if status in (404, 405):
        return _fatal(said, "Check the model's name and its api_base, which usually ends in /v1")
    # Some servers report a feature that they lack as a fault of their own.
    lacking = status in (500, 501) and "support" in text.lower()
    if lacking and isinstance(refused := _refused_setting(text, said, request), CallError):
        return refused
    billed = read_usage(found)
    # A gateway that stopped waiting does not stop the model behind it.
    charged = billed if billed.input_tokens or status in (200, 408, 504, 524) else None
    if status in (408, 409) or not 400 <= status < 500:
        return CallError(said, "transient", (wait or 0.0) if status in (503, 529) else wait, billed=charged)
    return _refused_setting(text, said, request) or CallError(said, billed=charged)


def decoded(body: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(body)
    return body


def _texts(value: Any) -> Iterator[str]:
    """The words of a body of any shape, without the request that a validation error echoes as its input."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "input"]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _said(request: Request, what: str, text: str) -> str:
    model = request.model
    where = f"{model.name} at {model.api_base}" if model.api_base else model.name
    return f"{where} {what}: {' '.join(redact_error(encodable(text)).split())[:400]}"


def _login(model: Model) -> str:
    if model.api_key_env:
        return f"Check the key in {model.api_key_env} and its access to this model"
    key = "Check the key (name its environment variable in the model's api_key_env)"
    return f"{LOGINS.get(provider(model), key)}, with access to this model"


def _refused_setting(text: str, said: str, request: Request) -> Exception | None:
    for setting in request.settings:
        if re.search(_NAMED_AS.get(setting, rf"\b{re.escape(setting)}\b"), text, re.I):
            if setting not in request.model.settings:
                return CallError(said, "refused_default", setting=setting)
            if _REFUSED.search(text):
                return _fatal(said, f"Change or remove the model's `{setting}`")
    return None


def _fatal(said: str, remedy: str) -> PromptlabError:
    return PromptlabError(f"{said}\n{remedy}, then run again. The replies so far are kept.")


def _retry_after(body: str, headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return max(map(_duration, _WAIT_IN_BODY.findall(body)), default=None)


def _until_reset(headers: Mapping[str, str]) -> float | None:
    """The wait for every limit that is used up, or if none says so, for the first to be reset."""
    resets = {name: _duration(text) for name, text in headers.items() if name.startswith("x-ratelimit-reset")}
    used_up = [
        wait for name, wait in resets.items() if headers.get(name.replace("reset", "remaining")) == "0"
    ]
    return max(used_up) if used_up else min(filter(None, resets.values()), default=None)


def _duration(text: str) -> float:
    """The seconds in "6m0s", "20ms" or "1.5", or until a moment in seconds or milliseconds since 1970."""
    parts = re.findall(r"(\d+(?:\.\d+)?)(ms|[hms]|)", text)
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds > 1e12:
        seconds /= 1000
    return max(0.0, seconds - time.time()) if seconds > 1e9 else seconds
