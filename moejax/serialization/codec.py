"""Values as JSON and a table of arrays. A list or a scalar is itself; anything else is `{tag: contents}`."""

import datetime
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from moejax.serialization.schema import RECORDS

_RECORD_TAGS = {schema.python_class: tag for tag, schema in RECORDS.items()}


class Encoder:
    """Collects the numeric `arrays` while it encodes. An array that several speakers share is stored once."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._seen: dict[int, tuple[str, np.ndarray]] = {}

    def encode(self, value: Any) -> Any:
        match value:
            case np.ndarray() if value.dtype.kind in "biuf":
                name = self._seen.setdefault(id(value), (str(len(self._seen)), value))[0]
                self.arrays[name] = np.array(value, order="C")
                return {"array": name}
            case np.ndarray():
                items = value.view(np.int64) if value.dtype.kind in "mM" else value
                return {"labels": [value.dtype.str, self.encode(items.tolist())]}
            case np.generic():
                return self.encode(value.item())
            case datetime.date():
                return {"timestamp" if isinstance(value, datetime.datetime) else "date": value.isoformat()}
            case bytes():
                return {"bytes": value.hex()}
            case tuple() if type(value) in _RECORD_TAGS:
                tag = _RECORD_TAGS[type(value)]
                return {
                    tag: {name: self.encode(getattr(value, field)) for name, field in RECORDS[tag].attributes.items()}
                }
            case tuple():
                return {"tuple": self.encode(list(value))}
            case dict() if not all(isinstance(name, str) for name in value):
                return {"pairs": self.encode(list(map(list, value.items())))}
            case dict():
                return {"dict": {name: self.encode(item) for name, item in value.items()}}
            case np.dtype() | type():
                return np.dtype(value).name
            case None | str() | int() | float():
                return value
        return [self.encode(item) for item in value]


def build_record(tag: str, fields: dict[str, Any]) -> Any:
    schema = RECORDS[tag]
    return schema.python_class(**{schema.attributes[name]: value for name, value in fields.items()})


def decode(
    value: Any, arrays: dict[str, np.ndarray], build: Callable[[str, dict[str, Any]], Any] = build_record
) -> Any:
    """Invert `Encoder.encode`. `build(tag, fields)` makes the records."""
    if isinstance(value, list):
        return [decode(item, arrays, build) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, contents),) = value.items()
    match tag:
        case "array":
            return arrays[str(contents)]
        case "labels":
            return np.array(decode(contents[1], arrays, build), contents[0])
        case "timestamp":
            return pd.Timestamp(contents)
        case "date":
            return datetime.date.fromisoformat(contents)
        case "bytes":
            return bytes.fromhex(contents)
        case "pairs":
            return dict(decode(contents, arrays, build))
        case "tuple":
            return tuple(decode(contents, arrays, build))
    fields = {name: decode(item, arrays, build) for name, item in contents.items()}
    return fields if tag == "dict" else build(tag, fields)
