"""The saved form of a `frames.Reconciler`. docs/formats.md specifies it."""

import io
import json
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from cohercast._checks import whole_number
from cohercast._files import replacing
from cohercast.frames.columns import TARGET, WHOLE
from cohercast.frames.history import SUM
from cohercast.frames.intake import Timing
from cohercast.frames.memory import BEFORE_ALL, HierarchyChange, Learner, LearnerKey, Memory, Panel
from cohercast.frames.steps import DAY, MONTH, plain_freq
from cohercast.frames.timeline import Numbering
from cohercast.frames.update import Options
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.online.reconciler import OnlineReconciler
from cohercast.reconciliation.online.settings import Prior

FORMAT, VERSION = "cohercast frames state", 2
_HEADER = "header.json"
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a member; it ends with the lengths of the two fields that follow
_PANELS = ("forecasts", "actuals", "sums")
_NUMBERS = ("checkpoint", "offset", "first", "batch")


def write(path: Path, memory: Memory, options: Options) -> None:
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:

        def reconciler(each: OnlineReconciler) -> str:
            with archive.open(zipfile.ZipInfo(name := str(len(archive.filelist))), "w", force_zip64=True) as member:
                each.save(member)
            return name

        def array(values: Any, dtype: str) -> str:
            content = np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data
            archive.writestr(zipfile.ZipInfo(name := str(len(archive.filelist))), content)
            return name

        def panel(each: Panel) -> dict[str, Any]:
            stamps = {"cutoffs": array(each.cutoffs, "<i8"), "times": array(each.times, "<i8")}
            return {"names": each.names, **stamps, "columns": {k: array(v, "<f8") for k, v in each.columns.items()}}

        header = {
            "format": FORMAT,
            "version": VERSION,
            "options": {**vars(options), "timing": options.timing._asdict()},
            "hierarchy": reconciler(_holding(memory.hierarchy)),
            "changes": [(cutoff, reconciler(_holding(hierarchy))) for cutoff, hierarchy in memory.changes],
            "learners": [(key, reconciler(learner.whole())) for key, learner in memory.learners.items()],
            "residuals": [(key, panel(each)) for key, each in memory.residuals.items()],
            **{name: panel(getattr(memory, name)) for name in _PANELS},
            "calendar": [
                array(memory.calendar.stamps, "<i8"),
                array(memory.calendar.ticks, "<i8"),
                *memory.calendar[2:],
            ],
        }
        header |= {field.name: getattr(memory, field.name) for field in fields(memory) if field.name not in header}
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, default=_plain))


def _plain(value: Any) -> Any:
    return vars(value) if isinstance(value, Prior) else np.asarray(value).tolist()


def _holding(hierarchy: Hierarchy) -> OnlineReconciler:
    """The smallest reconciler that holds it, so that hierarchies have one saved form."""
    return OnlineReconciler(hierarchy, forgetting=1.0, strength=1.0, window=1, intervals="plain")


def read(path: Path) -> tuple[Memory, Options]:
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
    reconciler = None if is_archive else OnlineReconciler.load(path)
    if reconciler is not None and "frames" not in reconciler.notes:
        raise ValueError(f"{path} was not made from frames or files, so it has no times to resume from")
    try:
        if reconciler is not None:
            return _from_version_1(reconciler, reconciler.notes["frames"])
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            return _from_archive(archive, file)
    except (zipfile.BadZipFile, EOFError, struct.error, NotImplementedError, OSError) as error:
        raise ValueError(f"{path} is truncated or altered: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError) as error:
        raise ValueError(f"{path} is not a saved state that this release can use: {error}") from None


class _Member(io.RawIOBase):
    """A stored member, read in place: zipfile's own reader starts again at each seek. Reconcilers check themselves."""

    def __init__(self, file: BinaryIO, member: zipfile.ZipInfo) -> None:
        file.seek(member.header_offset)
        self._start = (
            member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        )
        self._file, self._end = file, min(self._start + member.file_size, file.seek(0, io.SEEK_END))
        self.seek(0)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(origin + offset) - self._start

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._end - self._file.tell())
        return self._file.read(left if size < 0 else min(size, left))


def _from_archive(archive: zipfile.ZipFile, file: BinaryIO) -> tuple[Memory, Options]:
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.filelist):
        raise ValueError("it is compressed")  # so its size bounds the memory that reading takes
    header, unread = json.loads(archive.read(_HEADER)), set(archive.namelist())
    if header["format"] != FORMAT:
        raise ValueError(f"its format is {header['format']!r}")
    if header["version"] > VERSION:
        raise ValueError(f"it has format version {header['version']}, newer than {VERSION}; upgrade cohercast")

    def get(name: str) -> bytes:
        unread.remove(name)
        return archive.read(name)

    def panel(each: Mapping[str, Any]) -> Panel:
        cutoffs, times = np.array([np.frombuffer(get(each[name]), "<i8") for name in ("cutoffs", "times")])
        shape = (len(times), len(each["names"]))
        columns = {k: np.frombuffer(get(v), "<f8").reshape(shape) for k, v in each["columns"].items()}
        return Panel([str(name) for name in each["names"]], cutoffs, times, columns)

    def reconciler(name: str) -> OnlineReconciler:
        unread.remove(name)
        return OnlineReconciler.load(cast(BinaryIO, _Member(file, archive.getinfo(name))))

    stamps, ticks = np.array([np.frombuffer(get(name), "<i8") for name in header["calendar"][:2]])
    numbers: dict[str, Any] = {name: whole_number(name, header[name], BEFORE_ALL, 2**63 - 1) for name in _NUMBERS}
    panels: dict[str, Any] = {name: panel(header[name]) for name in _PANELS}
    memory = Memory(
        hierarchy=reconciler(header["hierarchy"]).hierarchy,
        changes=tuple(HierarchyChange(cutoff, reconciler(name).hierarchy) for cutoff, name in header["changes"]),
        learners={LearnerKey(*key): Learner.of(reconciler(name)) for key, name in header["learners"]},
        residuals={LearnerKey(*key): panel(each) for key, each in header["residuals"]},
        roles={name: (model, quantile) for name, (model, quantile) in header["roles"].items()},
        series=tuple(header["series"]),
        retired=tuple(header["retired"]),
        calendar=Numbering(stamps, ticks, *header["calendar"][2:]),
        unpaired=header["unpaired"] and tuple(header["unpaired"]),
        **{name: header[name] for name in ("kind", "reach")},
        **numbers,
        **panels,
    )
    options = header["options"]
    if isinstance(prior := options["settings"].get("prior"), dict):
        options["settings"]["prior"] = Prior(**prior)
    return memory, Options(**options | {"timing": Timing(**options["timing"])})


def _from_version_1(fleet: OnlineReconciler, progress: Mapping[str, Any]) -> tuple[Memory, Options]:
    """One member a model, just after the last cutoff. Its step of time stays, since its horizons count in that."""
    models, horizon, hierarchy = list(map(str, progress["models"])), progress["horizon"], fleet.hierarchy
    cutoffs, freq = np.array(progress["cutoffs"], np.int64), None
    values = np.array(progress["actuals"], float).reshape(-1, len(hierarchy.leaves))
    if horizon is None:
        origin, step = map(int, progress["calendar"])
        ticks = (cutoffs - origin + step // 2) // step
        due = cutoffs[-1] + step * np.arange(1, len(values) + 1)
        freq = plain_freq(step if progress["kind"] == WHOLE else {DAY: "D", MONTH: "MS"}.get(step, f"{step}us"))
    else:
        ticks, due = np.arange(len(cutoffs)), cutoffs[-horizon:]
        values = values[horizon - len(due) : horizon]
    memory = Memory(
        hierarchy,
        checkpoint=int(cutoffs[-1]),
        learners={LearnerKey(model): Learner.of(fleet.member(i)) for i, model in enumerate(models)},
        actuals=Panel([str(leaf) for leaf in hierarchy.leaves], due, due, {TARGET: values.reshape(len(due), -1)}),
        sums=Panel(models, cutoffs, cutoffs, {SUM: np.full((len(cutoffs), len(models)), np.nan)}),
        roles={model: (model, None) for model in models},
        kind=progress["kind"],
        offset=horizon or 0,
        calendar=Numbering(cutoffs, ticks),
        first=BEFORE_ALL if progress["forgotten"] else int(cutoffs[0]),
        batch=int(progress["batch"]),
    )
    names = ("forgetting", "strength", "prior", "update_every", "nonnegative", "window")
    settings = {name: getattr(fleet.settings, name) for name in names}
    return memory, Options({}, None, Timing(horizon, None, freq), None, settings)
