"""A hub's files. docs/formats.md describes the format."""

import dataclasses
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import msgspec
import zmq
from pyarrow import fs
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode, reachable_at
from gsbp_ray.exchange.hub.protocol.messages import Entry, Parcel, Plan
from gsbp_ray.records import file_bytes
from gsbp_ray.records.file_bytes import Content, FileBytes, chunks_of, crc32_of
from gsbp_ray.runs.store.files import DRAFTS, DamagedFileError, Files
from gsbp_ray.runs.store.home_lock import HomeLock
from gsbp_ray.spec.sites import Address

logger = logging.getLogger(__name__)

HUB_FORMAT = 2
UNTRAINED_FILE = "untrained.safetensors"
STATE_FILE, MODEL_FILE, CODE_FILE = "state.safetensors", "model.safetensors", "join-code"
SiteState = Literal["waiting", "catching up", "training", "absent", "left", "refused", "removed"]


class Keys(BaseModel):
    format: int = HUB_FORMAT
    hub_secret: str = ""
    site_secret: str = ""


class Incarnation(BaseModel):
    """One process as a site. One that is started again is a new incarnation of the same site."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    incarnation: int = Field(alias="life")
    site: int
    name: str
    token: str
    refusal: str | None = None


class DataShares(BaseModel):
    """Into how many parts one set of data is divided, and each site's place by its token."""

    parts: int = Field(ge=1)
    places: dict[str, int] = {}


class Drawn(msgspec.Struct, array_like=True):
    """A round's plan and a bit for each block, with which it can land even after a lost entry."""

    plan: Plan
    blocks: bytes


class _Head(msgspec.Struct, array_like=True):
    entry: Entry
    checksum: int
    drawn: Drawn | None = None


class Stored(NamedTuple):
    """A whole entry."""

    parcel: Parcel
    drawn: Drawn | None


class SiteStatus(BaseModel):
    """A site's latest incarnation. Its counts are of all of them, since the hub was started."""

    site: int
    name: str
    state: SiteState
    is_host: bool = False  # a job's own workers
    address: str | None = None  # from which it has connected
    process: int | None = None
    loss: float | None = None  # that it has last logged
    reason: str | None = None
    steps: int = 0
    step_ms: float | None = None
    batch: int | None = None  # in a job its samples in a step, and otherwise its workers
    ping_ms: float | None = None
    link_mbit_s: float | None = None
    share: float = 0  # of the samples
    rounds: int = 0
    absences: int = 0  # how often the run went on without it


class HubStatus(BaseModel):
    state: Literal["waiting", "running", "finished"] = "waiting"
    step: int = 0
    loss: float | None = None  # the mean of the training sites'
    rounds: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    sites: list[SiteStatus] = []


_INCARNATIONS, _SHARES = TypeAdapter(list[Incarnation]), TypeAdapter(dict[str, DataShares])
Parsed = TypeVar("Parsed")


class HubFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._files = Files(fs.LocalFileSystem(), str(self.path))
        self._lock: HomeLock | None = None
        self.has_lost_files = False

    def create(self) -> None:
        """With new keys, unless it has them. An earlier format is marked as today's."""
        if keys := self.read_keys():
            if keys.format < HUB_FORMAT:
                marked = keys.model_copy(update={"format": HUB_FORMAT})
                self._write_secret("hub.json", marked.model_dump_json())
            return
        if (self.path / STATE_FILE).exists() or (self.path / MODEL_FILE).exists():
            raise SetupError(f"{self.path} holds weights, but no hub.json: choose another --home")
        self._files.create()
        hub, site = (zmq.curve_keypair()[1].decode() for _ in range(2))
        self._write_secret("hub.json", Keys(hub_secret=hub, site_secret=site).model_dump_json())

    def of_optimizer(self, place: int) -> "HubFolder":
        """The folder of the run of the sites' second optimizer, or of a later one."""
        folder = HubFolder(self.path / "optimizers" / str(place))
        folder._files.create()
        return folder

    def further_optimizers(self) -> list[int]:
        return [int(each.parent.name) for each in self.path.glob(f"optimizers/*/{STATE_FILE}")]

    def hold(self) -> None:
        """For as long as this process lives. What a killed hub was writing is removed."""
        self._lock = HomeLock(self.path, "hub")
        self._lock.hold()
        for draft in self.path.rglob(DRAFTS):
            if draft.parent.name != "removals":  # which other processes write
                draft.unlink()

    def is_held(self) -> bool:
        """By a hub that is running."""
        try:
            (lock := HomeLock(self.path, "hub")).hold()
        except SetupError:
            return True
        lock.close()
        return False

    def read_keys(self) -> Keys | None:
        try:
            keys = self._files.read_record("hub.json", Keys)
        except DamagedFileError as error:
            raise SetupError(str(error)) from error
        if keys and not 1 <= keys.format <= HUB_FORMAT:
            raise SetupError(
                f"{self.path} has format {keys.format}, and this release of gsbp-ray reads "
                f"formats up to {HUB_FORMAT}"
            )
        return keys

    def publish_code(self, listen: Address, advertise: str | None) -> JoinCode:
        keys = self.read_keys()
        assert keys
        address = Address.parse(advertise) if advertise else reachable_at(listen)
        code = JoinCode(
            address, zmq.curve_public(keys.hub_secret.encode()), keys.site_secret.encode()
        )
        self.write_code(code)
        return code

    def write_code(self, code: JoinCode) -> None:
        self._files.create()
        self._write_secret(CODE_FILE, code.reveal())

    def read_code(self) -> str | None:
        content = self._files.read(CODE_FILE)
        return content.decode().strip() if content else None

    def own_code(self, address: Address | None) -> str:
        """For a job's workers. `address` is that of its own hub; one that has joined has none."""
        if not (text := self.read_code()):
            raise SetupError(f"{self.path / CODE_FILE} is gone")
        code = JoinCode.parse(text)
        return dataclasses.replace(code, address=address or code.address).reveal()

    def write_status(self, status: HubStatus) -> None:
        self._files.write_record("status.json", status)

    def read_status(self) -> HubStatus | None:
        return self._files.read_record("status.json", HubStatus)

    def write_incarnations(self, incarnations: Sequence[Incarnation]) -> None:
        self._files.write(
            "lives.json", _INCARNATIONS.dump_json(list(incarnations), indent=2), durable=True
        )

    def read_incarnations(self) -> list[Incarnation]:
        lost = "the record of which sites had joined or were removed"
        return self.read_or_set_aside("lives.json", _json_of(_INCARNATIONS), lost) or []

    def write_shares(self, shares: dict[str, DataShares]) -> None:
        self._files.write("shares.json", _SHARES.dump_json(shares, indent=2), durable=True)

    def read_shares(self) -> dict[str, DataShares]:
        lost = "the record of how the sites have divided their data"
        return self.read_or_set_aside("shares.json", _json_of(_SHARES), lost) or {}

    def write_untrained(self, content: Content) -> None:
        self._files.write(UNTRAINED_FILE, content, durable=True)

    def read_or_set_aside(
        self, name: str, parse: Callable[[FileBytes], Parsed], lost: str
    ) -> Parsed | None:
        """For a file that a run can go on without. `lost` says what it held."""
        try:
            return parse(FileBytes((self.path / name).open("rb")))
        except FileNotFoundError:
            return None
        except ValueError:
            kept_at = self.set_aside([name])
            logger.warning(f"{name} is damaged, and is now in {kept_at}. Lost with it is {lost}.")
            return None

    def set_aside(self, names: Iterable[str]) -> Path:
        """Returns the folder that they are in now."""
        folder, self.has_lost_files = self.path / "damaged" / time.strftime("%Y%m%d-%H%M%S"), True
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(folder / name)
        return folder

    def request_removal(self, site: int) -> None:
        self._files.write(f"removals/{site}", b"")

    def take_removals(self) -> list[int]:
        names = [name for name in self._files.names_in("removals") if name.isdecimal()]
        for name in names:
            self._files.remove(f"removals/{name}")
        return list(map(int, names))

    def add_entry(self, parcel: Parcel, sites: Sequence[int], drawn: Drawn | None) -> None:
        """Before any site hears of it. `sites` are those that took part."""
        entry = parcel.message
        assert isinstance(entry, Entry)
        head = msgspec.json.encode(_Head(entry, crc32_of(parcel.body), drawn))
        self._files.write(f"entries/{entry.number:012d}", head + b"\n", parcel.body)
        line = {"number": entry.number, "kind": entry.kind, "step": entry.progress.step}
        with (self.path / "rounds.jsonl").open("a") as record:
            record.write(f"{json.dumps(line | {'sites': sites, 'lives': entry.parts})}\n")

    def entries_after(self, number: int) -> Iterator[tuple[str, Stored | None]]:
        """Each file's name, with its entry if that is whole."""
        for name in self._entry_names():
            if int(name) > number:
                yield f"entries/{name}", self._read_entry(name)

    def entry_body(self, number: int) -> FileBytes:
        """It can still be read once its file has been removed."""
        return self._open_entry(f"{number:012d}")[1]

    def write_state(self, files: Mapping[str, Content], number: int) -> None:
        """The entries up to `number` are then no longer needed."""
        for name, content in files.items():
            self._files.write(name, content, durable=True)
        for name in self._entry_names():
            if int(name) <= number:
                self._files.remove(f"entries/{name}")

    def _entry_names(self) -> list[str]:
        return [name for name in self._files.names_in("entries") if name.isdecimal()]

    def _open_entry(self, name: str) -> tuple[bytes, FileBytes]:
        file = (self.path / "entries" / name).open("rb")
        return (line := file.readline()), FileBytes(file, len(line))

    def _read_entry(self, name: str) -> Stored | None:
        line, body = self._open_entry(name)
        try:
            head = msgspec.json.decode(line, type=_Head)
        except (msgspec.DecodeError, UnicodeError):
            return None
        if crc32_of(body) != head.checksum or head.entry.number != int(name):
            return None
        own = body[:] if len(body) <= file_bytes.MOST_HELD else FileBytes.of(chunks_of(body))
        return Stored(Parcel(head.entry, own), head.drawn)

    def _write_secret(self, name: str, text: str) -> None:
        self._files.write(name, f"{text}\n".encode(), durable=True, mode=0o600)


def _json_of(kind: TypeAdapter[Parsed]) -> Callable[[FileBytes], Parsed]:
    return lambda content: kind.validate_json(content[:])
