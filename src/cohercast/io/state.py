"""A state file that scheduled runs share: no batch is learned twice, and no kill or second copy loses one."""

import fcntl
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from cohercast._files import replacing
from cohercast.frames.replay import Replay, progress_of
from cohercast.reconciliation.online.reconciler import OnlineReconciler


class StateFile:
    """Holds `path`.lock while open, and keeps the state before the latest batch as `path`.previous."""

    def __init__(self, path: Path | None) -> None:
        self._path, self.repeated = None if path is None else path.resolve(), False
        self._lock: IO[bytes] | None = None

    def __enter__(self) -> Self:
        if self._path is not None:
            self._lock = self._beside("lock").open("ab")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        return self

    def __exit__(self, *error: object) -> None:
        if self._lock is not None:
            self._lock.close()

    def resume(
        self, align: Callable[[OnlineReconciler | None, dict[str, Any]], Replay], settings: dict[str, Any]
    ) -> Replay:
        """From the saved state; or, if the latest batch comes again, from the one before, to give the same output."""
        if self._path is None or not self._path.exists():
            return align(None, settings)
        reconciler = OnlineReconciler.load(self._path)
        replay, progress = align(reconciler, settings), progress_of(reconciler)
        old = replay.schedule.old_cutoffs
        if not (np.isin(old, progress.cutoffs) | (old < progress.cutoffs[0]) & (progress.forgotten > 0)).all():
            raise ValueError(
                f"{replay.frame.source} has forecasts from before the saved state's latest that it has never seen; "
                "batches must arrive in order of time"
            )
        if replay.shape[0] or old.max() < progress.batch:
            return replay
        self.repeated = True
        if progress.runs == 1:
            saved = vars(reconciler.settings)
            return align(None, {name: value for name, value in saved.items() if name not in ("horizon", "batch")})
        previous = self._beside("previous")
        return align(OnlineReconciler.load(previous), settings) if previous.exists() else replay

    def commit(self, reconciler: OnlineReconciler) -> None:
        if self._path is None or self.repeated:
            return
        if self._path.exists():
            with replacing(self._beside("previous")) as scratch:
                shutil.copy(self._path, scratch)
        reconciler.save(self._path)

    def _beside(self, ending: str) -> Path:
        return Path(f"{self._path}.{ending}")
