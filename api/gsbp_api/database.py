"""The job index. The runs' folders hold the truth; this makes them quick to list."""

import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from gsbp_api.schemas import ACTIVE_STATES
from gsbp_api.service_lock import AdvisoryLock, ServiceLock
from gsbp_ray.errors import SetupError
from gsbp_ray.records.causes import Cause
from gsbp_ray.runs.store.home_lock import HomeLock
from gsbp_ray.spec.job import ClusterSpec
from gsbp_ray.spec.stored import unchecked


class UtcDateTime(sa.TypeDecorator[datetime]):
    """SQLite forgets time zones."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Any) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Any) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class AnyText(sa.TypeDecorator[str]):
    """An error's text may hold anything, and PostgreSQL refuses NUL."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and value.replace("\0", "\N{REPLACEMENT CHARACTER}")


class CauseText(sa.TypeDecorator[Cause]):
    """Not an enum of the database, so that a new cause needs no migration."""

    impl = sa.String(32)
    cache_ok = True

    def process_result_value(self, value: str | None, dialect: Any) -> Cause | None:
        # Another release's cause reads as none. The job's `reason` still says it in words.
        return next((cause for cause in Cause if cause == value), None)

    def process_bind_param(self, value: Cause | None, dialect: Any) -> str | None:
        return value.value if value else None


class Base(DeclarativeBase):
    pass


class JobRow(Base):
    __tablename__ = "jobs"

    number: Mapped[int] = mapped_column(primary_key=True)  # the order of arrival
    id: Mapped[str] = mapped_column(sa.String(64), unique=True)
    name: Mapped[str] = mapped_column(sa.String(200))
    state: Mapped[str] = mapped_column(sa.String(16), index=True)
    reason: Mapped[str | None] = mapped_column(AnyText)
    notice: Mapped[str | None] = mapped_column(AnyText)
    spec: Mapped[dict[str, Any]] = mapped_column(sa.JSON)
    progress: Mapped[dict[str, Any]] = mapped_column(sa.JSON)
    summary: Mapped[dict[str, Any]] = mapped_column(sa.JSON)
    created_at: Mapped[datetime] = mapped_column(UtcDateTime)
    queued_at: Mapped[datetime] = mapped_column(UtcDateTime)
    finished_at: Mapped[datetime | None] = mapped_column(UtcDateTime)
    # False for a run that was started some other way, and found in the storage.
    posted: Mapped[bool]
    idempotency_key: Mapped[str | None] = mapped_column(sa.String(200), unique=True)
    comparison_id: Mapped[str | None] = mapped_column(sa.String(64), index=True)
    cause: Mapped[Cause | None] = mapped_column(CauseText)
    # Kept here as well as in the run's folder, so that a job can be stopped while that fails.
    stop: Mapped[Cause | None] = mapped_column(CauseText)
    # Its name as `searchable` has it. Databases differ on the case of letters such as É.
    searchable: Mapped[str | None] = mapped_column(sa.Text)

    @property
    def stopping(self) -> bool:
        return self.stop is not None and self.state in ACTIVE_STATES

    @cached_property
    def cluster(self) -> ClusterSpec:
        return unchecked(ClusterSpec, self.spec["cluster"], "cluster")


class ComparisonRow(Base):
    __tablename__ = "comparisons"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(sa.String(64), unique=True)
    name: Mapped[str] = mapped_column(sa.String(200))
    request: Mapped[dict[str, Any]] = mapped_column(sa.JSON)
    created_at: Mapped[datetime] = mapped_column(UtcDateTime)
    idempotency_key: Mapped[str | None] = mapped_column(sa.String(200), unique=True)
    added_seeds: Mapped[list[int] | None] = mapped_column(sa.JSON)


def searchable(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\0", " ").split())


class Database(NamedTuple):
    engine: sa.Engine
    lock: ServiceLock


@contextmanager
def open_database(home: Path, address: str | None = None) -> Iterator[Database]:
    """At this release's schema, and for this service alone."""
    with ExitStack() as stack:
        try:
            engine = _postgres(address) if address else _sqlite(home)
            stack.callback(engine.dispose)
            lock: ServiceLock = AdvisoryLock(engine) if address else HomeLock(home, "service")
            stack.callback(lock.close)
            lock.hold()
            config = Config()
            config.set_main_option("script_location", "gsbp_api:migrations")
            with engine.begin() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        except CommandError as error:
            raise SetupError(f"the database is of a newer release of gsbp-ray ({error})") from error
        except sa.exc.DBAPIError as error:
            raise SetupError(f"cannot open the database: {cause_of(error)}") from error
        yield Database(engine, lock)


def cause_of(error: sa.exc.DBAPIError) -> str:
    """Without the statement and its values."""
    return " ".join(str(error.orig).split())


def _sqlite(home: Path) -> sa.Engine:
    home.mkdir(parents=True, exist_ok=True)
    url = sa.URL.create("sqlite", database=str(home / "jobs.db"))
    engine = sa.create_engine(url, connect_args={"timeout": 30})
    with engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode=WAL")
    return engine


def _postgres(address: str) -> sa.Engine:
    try:
        url = sa.make_url(address)
        if url.get_backend_name() not in ("postgres", "postgresql"):
            raise ValueError
        url = url.set(drivername="postgresql+psycopg")
        engine = sa.create_engine(url, pool_pre_ping=True, connect_args={"connect_timeout": 10})
    except (sa.exc.ArgumentError, ValueError):
        # Without the address, which may hold a password.
        raise SetupError("--database: expected postgresql://USER:PASSWORD@HOST/NAME") from None
    except ImportError as error:
        raise SetupError("PostgreSQL needs its driver: pip install '.[postgres]'") from error
    return engine
