"""The DATA of a command, a table or recordings, as one DataFrame."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from moejax.cli.console import format_count, format_names, print_message
from moejax.cli.outputs import is_recordings
from moejax.data import selection
from moejax.data.tables import TableFile, open_table
from moejax.speech.audio import read_audio_info
from moejax.speech.corpus import Utterance, index_corpus
from moejax.speech.features import FRAME_SECONDS
from moejax.speech.frames import SILENT_UTTERANCES, load_frames
from moejax.speech.phones import MAPS, map_phones

#: The speaker of a table that names none.
DEFAULT_SPEAKER = "(the one speaker)"

type Options = dict[str, Any]


@dataclass
class Source:
    """The rows of DATA.

    Attributes:
        path: The file or directory.
        table: The rows. For recordings: the features, `speaker`, `utterance`, `time`, `phone` and perhaps `label`.
        file: The text of a table.
        column_errors: The error for each numeric column that holds a word. It is raised only if the column is used.
        utterances: The utterances of recordings.
        silent_utterances: The indices of those without any speech.
    """

    path: Path
    table: pd.DataFrame
    file: TableFile | None = None
    column_errors: dict[str, str] = field(default_factory=dict)
    utterances: list[Utterance] = field(default_factory=list)
    silent_utterances: Sequence[int] = ()

    def find_column(self, name: str, allows_text: bool = False) -> str:
        """Return the table's name for a column that is about to be used."""
        try:
            name = selection.find_column_name(self.table, name)
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None
        if name in self.column_errors and not allows_text:
            raise ValueError(self.column_errors[name])
        return name

    def find_speakers(self, options: Options, exclude: Sequence[str] = ()) -> selection.Speakers | None:
        """Return the speakers that --speaker-name, --speaker or the table's columns give."""
        if options.get("speaker_name") and not self.utterances:
            return selection.Speakers("speaker", pd.Series(options["speaker_name"], self.table.index))
        column = options["speaker"] and self.find_column(options["speaker"])
        return selection.find_speakers(self.table.drop(columns=list(exclude)), column)

    def find_complete_rows(self, columns: pd.DataFrame, optional: Sequence[str] = ()) -> np.ndarray:
        """Return which rows have a value in all of `columns`, and report the others. One of `optional` is enough."""
        is_missing = find_lacking_values(columns, optional)
        counts, is_complete = is_missing.sum(), ~is_missing.any(axis=1).to_numpy()
        detail = ", ".join(f"{count:,} lack {name}" for name, count in counts[counts > 0].items())
        if not is_complete.any():
            raise ValueError(f"{self.path}: no row has every column in use ({detail}).")
        if detail:
            print_message(f"Left out {(~is_complete).sum():,} of {len(is_complete):,} rows: {detail}.", stderr=True)
        return is_complete

    def read_as_typed(self) -> pd.DataFrame:
        """Return a table's selected rows with every cell as it was typed."""
        assert self.file is not None
        return self.file.read_as_text().loc[self.table.index].set_axis(self.table.columns, axis=1)

    def get_lowest_sample_rate(self) -> tuple[int, Path]:
        return min((read_audio_info(utterance.audio).samplerate, utterance.audio) for utterance in self.utterances)


def find_lacking_values(columns: pd.DataFrame, optional: Sequence[str]) -> pd.DataFrame:
    """Return which missing values make their row unusable. Those of `optional` do so only if all are missing."""
    is_missing = columns.loc[:, ~columns.columns.duplicated()].isna()
    is_missing.loc[~is_missing[list(optional)].all(axis=1), list(optional)] = False
    return is_missing


def list_optional_columns(estimator: Any, X: pd.DataFrame) -> list[str]:
    """Return the columns whose missing values the estimator marginalizes."""
    if not hasattr(estimator, "flag_outliers") or not X.isna().any(axis=None):
        return []
    return [name for name in X.select_dtypes("number") if name != estimator.group_column]


def parse_pairs(items: Sequence[str] | None, option: str) -> dict[str, str]:
    """Parse `A=B,C=D` as a mapping."""
    pairs = [pair.split("=", 1) for item in items or () for pair in item.split(",")]
    if malformed := [pair[0] for pair in pairs if len(pair) != 2]:
        raise ValueError(f"{option} takes OLD=NEW; got {malformed[0]!r}.")
    return {old.strip(): new.strip() for old, new in pairs}


def parse_phone_classes(target: str) -> dict[str, str] | None:
    """Return what --target means for recordings: the phones themselves, a built-in map, or a table of two columns."""
    if target.lower() in ("phone", "phones"):
        return None
    if target.lower() in MAPS:
        return MAPS[target.lower()]
    table = open_table(target).read_as_text() if Path(target).is_file() else None
    if table is None or table.shape[1] != 2:
        raise ValueError(f"For recordings --target is phone, broad, 39 or a table of phone and class; got {target!r}.")
    return dict(table.dropna().itertuples(index=False))


def _read_table_source(path: Path, options: Options) -> Source:
    file = open_table(path, options.get("encoding"), options.get("sheet"), options.get("decimal"))
    text_columns = [name.strip() for name in (options.get("text") or "").split(",")] + [options.get("speaker") or ""]
    table, column_errors = file.read_typed(text_columns)
    source = Source(path, table, file, column_errors)
    renames = {
        source.find_column(old, allows_text=True): new
        for old, new in parse_pairs(options.get("rename"), "--rename").items()
    }
    source.table = table.rename(columns=renames)
    source.column_errors = {renames.get(name, name): message for name, message in column_errors.items()}
    if len(duplicates := source.table.columns[source.table.columns.duplicated()]):
        raise ValueError(f"--rename makes two columns called {duplicates[0]!r}.")
    return source


def _read_recordings_source(
    path: Path, options: Options, front_end: str, is_labelled: bool, phone_classes: Any
) -> Source:
    utterances = index_corpus(
        path, is_labelled, **{name: options.get(name) for name in ("tier", "speaker_pattern", "speaker_name")}
    )
    frames = load_frames(utterances, front_end, options.get("tier"))
    table = pd.concat(frames, axis=1)
    if is_labelled:
        table["label"] = (
            table.phone if phone_classes is None else pd.Categorical(map_phones(table.phone, phone_classes))
        )
    speakers = sorted({utterance.speaker for utterance in utterances})
    n_recordings = len({utterance.audio for utterance in utterances})
    print_message(
        f"Found {format_count(len(speakers), 'speaker')} ({format_names(speakers)}) "
        f"in {format_count(n_recordings, 'recording')}, "
        f"with {len(table) * FRAME_SECONDS:,.1f} s {'labelled' if is_labelled else 'of audio'}.",
        stderr=True,
    )
    return Source(path, table, utterances=utterances, silent_utterances=frames.index.attrs[SILENT_UTTERANCES])


def _filter_rows(source: Source, conditions: Sequence[str]) -> None:
    n_rows = len(source.table)
    for condition in conditions:
        name, comparison, value = selection.parse_condition(condition)
        values = source.table[source.find_column(name, allows_text=comparison in ("=", "==", "!="))]
        source.table = source.table[selection.evaluate_condition(values, comparison, value)]
        if source.table.empty:
            raise ValueError(f"{source.path}: no row remains after --where {condition}.")
    print_message(f"--where keeps {len(source.table):,} of {n_rows:,} rows.", stderr=True)


def read_source(
    path: Path, options: Options, front_end: str | None, is_labelled: bool, phone_classes: Any = None
) -> Source:
    """Read DATA. `front_end` is `None` for a model of tables."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if is_recordings(path) != (front_end is not None):
        raise ValueError(f"The model is for {'recordings' if front_end else 'tables'}, which {path} is not.")
    source = (
        _read_table_source(path, options)
        if front_end is None
        else _read_recordings_source(path, options, front_end, is_labelled, phone_classes)
    )
    if options.get("where"):
        _filter_rows(source, options["where"])
    return source
