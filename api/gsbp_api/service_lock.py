"""Keeps a database to one service at a time, since two would each run its queue."""

from contextlib import suppress
from typing import Protocol

import sqlalchemy as sa

from gsbp_ray.errors import SetupError

_ADVISORY_KEY = int.from_bytes(b"gsbp")


class ServiceLock(Protocol):
    def hold(self) -> None:
        """Take the lock, unless it is still ours. Raises `SetupError` if another service has it."""

    def close(self) -> None: ...


class AdvisoryLock:
    """PostgreSQL's, which lasts only as long as the connection that took it."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._connection: sa.Connection | None = None

    def hold(self) -> None:
        if self._connection is not None:
            with suppress(sa.exc.DBAPIError):
                self._connection.scalar(sa.select(1))
                return
            self.close()
        with_lock = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        if not with_lock.scalar(sa.select(sa.func.pg_try_advisory_lock(_ADVISORY_KEY))):
            with_lock.close()
            raise SetupError(f"another service is using the database {self._engine.url.database}")
        self._connection = with_lock

    def close(self) -> None:
        if self._connection is not None:
            self._connection.invalidate()  # back in the pool, it would keep the lock
            self._connection.close()
            self._connection = None
