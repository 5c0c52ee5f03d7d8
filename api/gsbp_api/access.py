"""Who may call the service, and what their jobs may read and import."""

import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gsbp_api.sessions import Sessions
from gsbp_ray.errors import SetupError
from gsbp_ray.spec import data_roots
from gsbp_ray.spec.job import JobSpec

COOKIE = "gsbp_session"
# These describe the service, and hold nobody's data.
_OPEN_PATHS = ("/", "/healthz", "/docs", "/openapi.json")


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    data_roots: list[str] | None = None
    modules: Sequence[str] = ()
    models_with_code: Sequence[str] = ()
    script_roots: Sequence[str] = ()
    variables: Sequence[str] = ()  # that a script's spec may set, with * as a wildcard

    def roots_for(self, spec: JobSpec) -> list[str] | None:
        """What its workers keep to. A script that may run may read anything."""
        return list(self.script_roots) if spec.script else self.data_roots

    def admits(self, request: Request, sessions: Sessions | None) -> bool:
        """By the token, or by a cookie of one of the `sessions`."""
        if self.token is None:
            return True
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return hmac.compare_digest(given.strip().encode("latin-1"), self.token.encode())
        return sessions is not None and sessions.is_open(request.cookies.get(COOKIE, ""))

    def refusals(self, spec: JobSpec, who: str = "the service") -> dict[tuple[str, str], str]:
        """The fields of a spec that ask for more than the operator allows, each with why."""
        found = {
            place: f"{who} was not started with --allow-module {name.partition(':')[0]}"
            for place, name in spec.own_code().items()
            if not data_roots.allows_module(name, self.modules)
        }
        model = spec.model
        if model.trust_remote_code and {model.name, model.hub_name}.isdisjoint(
            self.models_with_code
        ):
            flag = f"--allow-remote-code {model.hub_name}"
            found["model", "trust_remote_code"] = f"{who} was not started with {flag}"
        for name in spec.script.env if spec.script else ():
            if not any(fnmatchcase(name, pattern) for pattern in self.variables):
                found["script", "env"] = f"{who} was not started with --allow-env {name}"
        for place, path in spec.paths().items():
            try:
                data_roots.candidates(path, self.roots_for(spec), place[0])
            except SetupError as error:
                found[place] = str(error)
        if (address := spec.data.address) and not data_roots.allows_address(
            address, self.data_roots
        ):
            found["data", "path"] = str(data_roots.refusal(address, self.data_roots))
        return found


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    """Asks for the token, and keeps out other web pages that the user has open."""

    def __init__(self, app: ASGIApp, access: Access, sessions: Sessions) -> None:
        self._app, self._access, self._sessions = app, access, sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["X-Content-Type-Options"] = "nosniff"  # or a browser might run a job's log
                headers.setdefault("Cache-Control", "no-cache")
            await send(message)

        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> JSONResponse | None:
        headers, path = request.headers, request.scope["path"]
        host = headers.get("host", "")
        if self._access.token is None and not is_loopback(_host_name(host)):
            return JSONResponse({"detail": "without a token, the Host must be loopback"}, 403)
        site = headers.get("sec-fetch-site")
        follows_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        embedded = site in ("cross-site", "same-site") and not follows_link
        # A proxy may change the Host, so the browser's own word comes first.
        own_origin = headers.get("origin") in (None, f"http://{host}", f"https://{host}")
        if embedded or not (own_origin or site == "same-origin"):
            return JSONResponse({"detail": "requests from other web origins are refused"}, 403)
        is_open = path in _OPEN_PATHS or path.startswith("/static/")
        if is_open or self._access.admits(request, self._sessions):
            return None
        detail = "send the service's token as 'Authorization: Bearer TOKEN'"
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
