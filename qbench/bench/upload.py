"""Posting a record to a server. No message here ever holds the token, or the URL's query."""

from __future__ import annotations

import hashlib
import http.client
import ipaddress
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

ATTEMPTS = 3
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_FIRST_PAUSE = 0.5
_LONGEST_TIMEOUT = 3600
_VISIBLE_ASCII = re.compile(r"[!-~]*")


class UploadError(OSError):
    pass


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        return None


@dataclass(frozen=True)
class Target:
    """Checked as it is made, so that a mistake shows before the measuring."""

    url: str = field(repr=False)
    token: str = field(default="", repr=False)
    timeout: float = 10.0

    def __post_init__(self) -> None:
        try:
            parts = urllib.parse.urlsplit(self.url)
            is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            (parts.hostname or "").encode("idna")
        except ValueError:
            is_web = False
        if not is_web or not _VISIBLE_ASCII.fullmatch(self.url):
            raise ValueError("--upload takes an http:// or https:// URL, in ASCII and without spaces")
        if parts.username is not None:
            raise ValueError("--upload takes no user or password in its URL; give a token instead")
        if not _VISIBLE_ASCII.fullmatch(self.token):
            raise ValueError("the upload token has a space, a line break or a character that is not ASCII")
        if self.token and parts.scheme == "http" and not self.is_local:
            raise ValueError(f"--upload would send its token to {self.server} unencrypted; use https://")
        if not 0 < self.timeout <= _LONGEST_TIMEOUT:
            raise ValueError(f"--upload-timeout must be above 0 and at most {_LONGEST_TIMEOUT} seconds")

    @property
    def server(self) -> str:
        parts = urllib.parse.urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc}"

    @property
    def is_local(self) -> bool:
        host = urllib.parse.urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"


def post(target: Target, text: str, *, sleep: Callable[[float], object] = time.sleep) -> None:
    body = text.encode()
    # The key lets a server ignore the repeat of a request whose answer was lost.
    headers = {"Content-Type": "application/json", "Idempotency-Key": hashlib.sha256(body).hexdigest()}
    if target.token:
        headers["Authorization"] = f"Bearer {target.token}"
    opener = urllib.request.build_opener(
        _NoRedirects, urllib.request.ProxyHandler({} if target.is_local else None)
    )
    for attempt in range(ATTEMPTS):
        if attempt:
            sleep(_FIRST_PAUSE * 2 ** (attempt - 1))
        try:
            opener.open(urllib.request.Request(target.url, body, headers), timeout=target.timeout).close()
            return
        except urllib.error.HTTPError as error:
            error.close()
            # The server's own words are left out, as they might quote the request.
            cause = f"HTTP {error.code} {http.client.responses.get(error.code, '')}".strip()
            if error.code not in _RETRIED_STATUSES:
                advice = "; a redirect is never followed, so give the final URL" * (300 <= error.code < 400)
                raise UploadError(f"the upload to {target.server} failed: {cause}{advice}") from None
        except http.client.HTTPException:
            cause = "no valid HTTP answer"
        except OSError as error:
            cause = str(getattr(error, "reason", error))
    raise UploadError(f"the upload to {target.server} failed {ATTEMPTS} times: {cause}")
