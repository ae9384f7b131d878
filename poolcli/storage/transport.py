"""HTTP requests, with connection pooling, redirects and retries.

urllib3's exceptions quote the URL with its query, so no error here includes or chains one.
"""

import math
import os
import random
import ssl
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes, urljoin

from poolcli import __version__
from poolcli.errors import PoolError, UsageError, make_missing_extra_error
from poolcli.runtime import system
from poolcli.storage.paths import Url, is_http_url
from poolcli.storage.store import FileUnavailable

try:
    import urllib3
    from urllib3 import exceptions
except ImportError:
    raise make_missing_extra_error("an HTTP or S3 URL", "remote") from None

MAX_CONCURRENT_REQUESTS = 64
_MAX_ATTEMPTS = 5
_MAX_REDIRECTS = 10
_FIRST_BACKOFF_SECONDS = 0.1
_DEFAULT_TIMEOUT_SECONDS = 30
_MAX_DRAINED_BYTES = 2**16  # of an unread body; a longer one costs more than a new connection
_TRANSIENT_STATUSES = frozenset({408, 429, *range(500, 600)}) - {501, 505}
_DEFAULT_HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"poolcli/{__version__}"}

type Response = urllib3.BaseHTTPResponse


class Request(NamedTuple):
    """One request. `auth_headers` are sent to the origin of `url` only."""

    method: str
    url: Url
    headers: Mapping[str, str] = {}
    auth_headers: Mapping[str, str] = {}
    body: bytes | None = None

    def __repr__(self) -> str:
        return f"<{self.method} {self.url}>"


class TransientError(Exception):
    """A request failed in a way that a retry may fix. The message is the cause."""

    def __init__(self, cause: str, retry_after_seconds: float = 0) -> None:
        super().__init__(cause)
        self.retry_after_seconds = retry_after_seconds


@cache
def get_request_executor() -> ThreadPoolExecutor:
    """Return the thread pool for concurrent requests. Its tasks must not wait for one another."""
    return ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS, "poolcli-request")


@cache
def _get_pool_manager(uses_tls: bool, proxy: str | None) -> urllib3.PoolManager:
    options: dict[str, Any] = {"maxsize": MAX_CONCURRENT_REQUESTS}
    if uses_tls:
        options["ssl_context"] = ssl.create_default_context()  # shared, since loading certificates is slow
    if proxy is None:
        return urllib3.PoolManager(**options)
    proxy_url = Url.from_text(proxy if "://" in proxy else f"http://{proxy}")
    proxy_headers = _make_basic_auth(proxy_url, "Proxy-Authorization")
    return urllib3.ProxyManager(str(proxy_url), proxy_headers=proxy_headers, **options)


system.register_fork_reset(get_request_executor.cache_clear)
system.register_fork_reset(_get_pool_manager.cache_clear)


def _find_proxy(scheme: str, host: str) -> str | None:
    """Return the proxy that the standard environment variables select, if any."""
    for name in (f"{scheme}_proxy", "all_proxy"):
        if proxy := os.environ.get(name) or os.environ.get(name.upper()):
            from urllib.request import proxy_bypass

            return None if proxy_bypass(host) else proxy
    return None


def _get_timeout() -> float:
    """Return the seconds to wait for a server that sends nothing."""
    text = os.environ.get("POOLCLI_REMOTE_TIMEOUT")
    try:
        timeout = float(text or _DEFAULT_TIMEOUT_SECONDS)
    except ValueError:
        timeout = math.nan
    if not 0 < timeout < math.inf:
        raise UsageError(f"POOLCLI_REMOTE_TIMEOUT is {text!r}; expected a positive number of seconds")
    return timeout


def _make_basic_auth(url: Url, header_name: str = "Authorization") -> dict[str, str]:
    """Return the header for the credentials of `url`, or no header if it has none."""
    if not url.credentials:
        return {}
    import base64

    user, _, password = url.credentials.partition(":")
    token = base64.b64encode(unquote_to_bytes(os.fsencode(f"{user}:{password}")))
    return {header_name: f"Basic {token.decode()}"}


def _may_receive_credentials(original: urllib3.util.Url, target: urllib3.util.Url) -> bool:
    """Return whether `target` has the origin of `original`, or is its upgrade to HTTPS on the default port."""
    if (original.host, original.port) != (target.host, target.port):
        return False
    return target.scheme == original.scheme or (target.scheme == "https" and target.port is None)


def _open_response(request: Request, timeout: float) -> Response:
    """Send `request` and follow the redirects of a GET. The body of the result is unread."""
    url = request.url
    original = urllib3.util.parse_url(url)
    for _ in range(_MAX_REDIRECTS + 1):
        target = urllib3.util.parse_url(url)
        headers = {**_DEFAULT_HEADERS, **request.headers}
        if _may_receive_credentials(original, target):
            headers |= {**_make_basic_auth(request.url), **request.auth_headers}
        headers |= _make_basic_auth(url)
        proxy = _find_proxy(target.scheme or "", target.netloc or "")
        response = _get_pool_manager(target.scheme == "https", proxy).urlopen(
            request.method,
            f"{url}?{url.query}" if url.query else str(url),
            body=request.body,
            headers=headers,
            timeout=timeout,
            redirect=False,
            retries=False,
            preload_content=False,
        )
        location = response.get_redirect_location()
        if not location or request.method != "GET":
            return response
        _release_connection(response)
        # The header was decoded as Latin-1, but servers send file names as UTF-8.
        url = Url.from_text(urljoin(str(url), location.encode("latin-1").decode(errors="surrogateescape")))
        if not is_http_url(url):
            raise FileUnavailable("the server redirects to a URL that is not HTTP or HTTPS; check the URL")
    raise FileUnavailable(f"the server redirects more than {_MAX_REDIRECTS} times; it may require a login")


def _release_connection(response: Response) -> None:
    """Return the connection of `response` to its pool. It is closed first if much of the body is unread."""
    if response.length_remaining is not None and response.length_remaining <= _MAX_DRAINED_BYTES:
        response.drain_conn()
    else:
        response.close()
    response.release_conn()


def describe_status(status: int) -> str:
    """Return an HTTP status with its standard phrase. The server's own phrase could quote the query."""
    return f"{status} {HTTPStatus(status).phrase}" if status in HTTPStatus else str(status)


def _convert_exception(error: exceptions.HTTPError | ValueError, timeout: float) -> Exception:
    """Return the error to raise for an exception of urllib3, chosen by its type."""
    match error:
        case exceptions.NameResolutionError():
            return TransientError("the host name cannot be resolved")
        case exceptions.NewConnectionError():
            return TransientError("the connection failed")
        case exceptions.TimeoutError():
            return TransientError(f"the server sent nothing within the timeout of {timeout:g} s")
        case exceptions.SSLError(args=(ssl.SSLCertVerificationError(), *_)):
            return PoolError("the server's TLS certificate cannot be verified; check the URL, or set SSL_CERT_FILE")
        case exceptions.SSLError():
            return TransientError("the TLS connection failed")
        case exceptions.ProxyError():
            return TransientError("the connection to the proxy failed")
        case exceptions.DecodeError():
            return TransientError("the response does not match its Content-Encoding")
        case ValueError():
            return PoolError("the URL, its redirect or the proxy is not valid; check the host and the port")
    return TransientError("the connection closed before the response was complete")


def _attempt_request[Result](request: Request, handle_response: Callable[[Response], Result], timeout: float) -> Result:
    try:
        response = _open_response(request, timeout)
        try:
            if response.status in _TRANSIENT_STATUSES:
                retry_after = response.headers.get("Retry-After", "")
                cause = f"the server answered {describe_status(response.status)}"
                raise TransientError(cause, int(retry_after) if retry_after.isdecimal() else 0)
            return handle_response(response)
        finally:
            _release_connection(response)
    except (exceptions.HTTPError, ValueError) as error:
        converted = _convert_exception(error, timeout)
    raise converted  # outside the handler, so that it has no __context__


def send_request[Result](request: Request, handle_response: Callable[[Response], Result]) -> Result:
    """Send `request` and return the result of `handle_response`, which reads the body.

    Both are retried after a transient failure, which `handle_response` may report as a TransientError.
    """
    timeout = _get_timeout()
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        try:
            return _attempt_request(request, handle_response, timeout)
        except TransientError as error:
            cause = str(error)
            backoff = _FIRST_BACKOFF_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1)
            delay = max(backoff, min(error.retry_after_seconds, timeout))
        if attempt < _MAX_ATTEMPTS:
            time.sleep(delay)
    raise PoolError(f"a request failed {_MAX_ATTEMPTS} times: {cause}; check the URL and the network, and run again")
