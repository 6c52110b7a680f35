"""Finding a corpus's recordings, and pairing each with its label file."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moejax.speech.audio import AUDIO_SUFFIXES
from moejax.speech.htk import read_master_label_file

#: In order of preference, where one recording has several.
LABEL_SUFFIXES = (".phn", ".textgrid", ".lab", ".rec")
#: Ends the stem of the TextGrids that `moejax predict` writes, which are no part of a corpus.
PREDICTED_SUFFIX = ".predicted"
#: Directories that separate kinds of file, and say nothing of the speaker.
_FORMAT_DIRECTORY = re.compile(
    r"(wav|audio|flac|mp3|sph|sound|lab|label|phn|textgrid|tg|alignment)s?(_?\d+k?)?|aligned", re.IGNORECASE
)


class Recording(NamedTuple):
    """A recording, its label file, its lower-case name, its directories below the root, and any TextGrid.

    The directories omit `wav/` and such. The TextGrid is the label file unless there is a `.phn` file too.
    """

    audio: Path
    labels: Path | None
    name: str
    directories: tuple[str, ...]
    textgrid: Path | None = None


def _walk_files(root: Path) -> Iterator[Path]:
    """Yield each visible file once. Links are followed last, and never to the root or above it."""
    visited = {root.resolve(), *root.resolve().parents}
    directories, links = deque([root]), deque[Path]()
    while directories or links:
        if not directories:
            link = links.popleft()
            if (target := link.resolve()) not in visited and target.exists():
                visited.add(target)
                yield from () if target.is_dir() else [link]
                directories.extend([link] if target.is_dir() else [])
            continue
        directory = directories.popleft()
        real_directory = directory.resolve()
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name == "__MACOSX" or real_directory / entry.name in visited:
                continue
            if entry.is_symlink():
                links.append(Path(entry))
                continue
            visited.add(real_directory / entry.name)
            if entry.is_dir():
                directories.append(Path(entry))
            else:
                yield Path(entry)


def _get_stem(path: Path) -> str:
    return re.sub(r"\.wav$", "", path.stem.lower())


def find_recordings(root: Path, needs_labels: bool) -> list[Recording]:
    """List the recordings under a directory, or one recording. A file without its partner is an error."""
    is_single = root.is_file()
    files = sorted(root.parent.iterdir()) if is_single else list(_walk_files(root))
    groups: dict[tuple, dict[str, Path]] = defaultdict(dict)
    for path in files:
        is_selected = (
            _get_stem(path) == _get_stem(root) if is_single else not _get_stem(path).endswith(PREDICTED_SUFFIX)
        )
        if is_selected and path.suffix.lower() in AUDIO_SUFFIXES + LABEL_SUFFIXES:
            parts = () if is_single else path.parent.relative_to(root).parts
            key = tuple(part for part in parts if not _FORMAT_DIRECTORY.fullmatch(part)), _get_stem(path)
            groups[key].setdefault(path.suffix.lower(), path)
    if not any(suffix in group for group in groups.values() for suffix in AUDIO_SUFFIXES):
        raise ValueError(f"{root} holds no recording ({', '.join(AUDIO_SUFFIXES)}).")

    master_files = [read_master_label_file(path) for path in files if needs_labels and path.suffix.lower() == ".mlf"]
    recordings, faults = [], []
    for (directories, name), group in groups.items():
        audio, labels = (
            next((group[s] for s in suffixes if s in group), None) for suffixes in (AUDIO_SUFFIXES, LABEL_SUFFIXES)
        )
        if audio is None:
            faults.append(f"{labels} has no recording")
            continue
        audio = root if is_single else audio
        labels = labels or next((master.path for master in master_files if master.find_lines(audio) is not None), None)
        if needs_labels and labels is None:
            faults.append(f"{audio} has no alignment (.phn, .TextGrid, .lab or an entry in an .mlf)")
        recordings.append(Recording(audio, labels, name, directories, group.get(".textgrid")))
    if faults:
        raise ValueError("; ".join(sorted(faults)[:5]) + (f"; and {len(faults) - 5} more." if len(faults) > 5 else "."))
    return recordings
