"""A hub's files. docs/formats.md describes the format."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec
import zmq
from pyarrow import fs
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode, reachable_at
from gsbp_ray.exchange.hub.protocol.messages import Entry, Parcel
from gsbp_ray.runs.store.files import DamagedFileError, Files
from gsbp_ray.runs.store.home_lock import HomeLock
from gsbp_ray.spec.sites import Address

HUB_FORMAT = 2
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


class SiteStatus(BaseModel):
    """A site's latest incarnation. Its counts are of all of them, since the hub was started."""

    site: int
    name: str
    state: SiteState
    is_host: bool = False  # a job's own workers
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
    rounds: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    sites: list[SiteStatus] = []


_INCARNATIONS = TypeAdapter(list[Incarnation])


class HubFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._files = Files(fs.LocalFileSystem(), str(self.path))
        self._lock: HomeLock | None = None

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
        """For as long as this process lives."""
        self._lock = HomeLock(self.path, "hub")
        self._lock.hold()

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

    def write_status(self, status: HubStatus) -> None:
        self._files.write_record("status.json", status)

    def read_status(self) -> HubStatus | None:
        return self._files.read_record("status.json", HubStatus)

    def write_incarnations(self, incarnations: Sequence[Incarnation]) -> None:
        self._files.write(
            "lives.json", _INCARNATIONS.dump_json(list(incarnations), indent=2), durable=True
        )

    def read_incarnations(self) -> list[Incarnation]:
        return self._files.read_parsed("lives.json", _INCARNATIONS.validate_json) or []

    def request_removal(self, site: int) -> None:
        self._files.write(f"removals/{site}", b"")

    def take_removals(self) -> list[int]:
        names = [name for name in self._files.names_in("removals") if name.isdecimal()]
        for name in names:
            self._files.remove(f"removals/{name}")
        return list(map(int, names))

    def add_entry(self, parcel: Parcel, sites: Sequence[int]) -> None:
        """Before any site hears of it. `sites` are those that took part."""
        entry = parcel.message
        assert isinstance(entry, Entry)
        head = msgspec.json.encode([entry, zlib.crc32(parcel.body)])
        self._files.write(f"entries/{entry.number:012d}", head + b"\n" + parcel.body)
        line = {"number": entry.number, "kind": entry.kind, "step": entry.progress.step}
        with (self.path / "rounds.jsonl").open("a") as record:
            record.write(f"{json.dumps(line | {'sites': sites, 'lives': entry.parts})}\n")

    def entries_after(self, number: int) -> Iterator[Parcel]:
        """As far as they are whole. A power cut may have cost the last ones, which are removed."""
        for name in self._files.names_in("entries"):
            if int(name) == number + 1 and (parcel := self._read_entry(name)):
                number += 1
                yield parcel
            elif int(name) > number:
                self._files.remove(f"entries/{name}")

    def write_state(self, files: Mapping[str, bytes], number: int) -> None:
        """As of the entry `number`, up to which the entries are then no longer needed."""
        for name, content in files.items():
            self._files.write(name, content, durable=True)
        for name in self._files.names_in("entries"):
            if int(name) <= number:
                self._files.remove(f"entries/{name}")

    def _read_entry(self, name: str) -> Parcel | None:
        head, _, body = (self._files.read(f"entries/{name}") or b"").partition(b"\n")
        try:
            entry, checksum = msgspec.json.decode(head, type=tuple[Entry, int])
        except msgspec.DecodeError:
            return None
        return Parcel(entry, body) if zlib.crc32(body) == checksum else None

    def _write_secret(self, name: str, text: str) -> None:
        self._files.write(name, f"{text}\n".encode(), durable=True, mode=0o600)
