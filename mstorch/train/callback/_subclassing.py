"""The private members of MindSpore's ModelCheckpoint that subclasses use to save by themselves."""

from __future__ import annotations

import re
from pathlib import Path


class CheckpointManager:
    """Lists the files that have a prefix, and deletes old ones."""

    def __init__(self, format: str = "ckpt") -> None:
        self._format = format
        self.ckpoint_filelist: list[str] = []

    @property
    def ckpoint_num(self) -> int:
        return len(self.ckpoint_filelist)

    def update_ckpoint_filelist(self, directory: str, prefix: str) -> None:
        """Find `prefix-<numbers>`, oldest first."""
        pattern = re.compile(rf"{re.escape(prefix)}-[\d_]+\.{self._format}")
        found = [path for path in Path(directory).iterdir() if pattern.fullmatch(path.name)]
        self.ckpoint_filelist = [str(path) for path in sorted(found, key=_age_order)]

    def remove_ckpoint_file(self, file_name: str) -> None:
        Path(file_name).unlink(missing_ok=True)
        self.ckpoint_filelist = [name for name in self.ckpoint_filelist if name != file_name]

    def remove_oldest_ckpoint_file(self) -> None:
        self.remove_ckpoint_file(self.ckpoint_filelist[0])

    def keep_one_ckpoint_per_minutes(self, minutes: float, cur_time: float) -> None:
        """Of the files of the last so many minutes, keep the first."""
        since = cur_time - 60 * minutes
        recent = [name for name in self.ckpoint_filelist if Path(name).stat().st_mtime > since]
        for name in recent[1:]:
            self.remove_ckpoint_file(name)


def _age_order(path: Path) -> tuple[int, list[int]]:
    """Files of quick steps may have the same time, and then their numbers decide."""
    return path.stat().st_mtime_ns, [int(number) for number in re.findall(r"\d+", path.name)]
