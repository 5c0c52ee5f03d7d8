"""The dashboard's sign-ins. Each is an empty file, so it outlasts a restart and a full disk."""

import hmac
import secrets
import time
from contextlib import suppress
from pathlib import Path

LIFETIME_S = 30 * 86_400


class Sessions:
    def __init__(self, folder: Path, token: str) -> None:
        self._folder, self._token = folder, token

    def begin(self) -> str:
        """Returns the cookie."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._folder.iterdir():
            if not _is_fresh(path):
                path.unlink(missing_ok=True)
        self._path(cookie := secrets.token_urlsafe()).touch()
        return cookie

    def is_open(self, cookie: str) -> bool:
        return _is_fresh(self._path(cookie))

    def end(self, cookie: str) -> None:
        self._path(cookie).unlink(missing_ok=True)

    def _path(self, cookie: str) -> Path:
        """The name does not give the cookie away, and a new token ends all sessions."""
        name = hmac.new(self._token.encode(), cookie.encode(errors="replace"), "sha256")
        return self._folder / name.hexdigest()


def _is_fresh(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - path.stat().st_mtime < LIFETIME_S
    return False
