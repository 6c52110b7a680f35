"""`save` and `load`. A file is safetensors, with everything but the arrays as JSON in its metadata. No pickle."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from sklearn.utils.validation import check_is_fitted

from moejax.data.files import write_atomically
from moejax.estimators.expert_base import CODE_PARAMETERS
from moejax.execution.distributed import is_writer
from moejax.serialization import version_1
from moejax.serialization.codec import Encoder, decode
from moejax.serialization.schema import ESTIMATORS, VERSION

FORMAT_NAME = "moejax"


def _compute_checksum(description: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _describe_model(model: Any) -> dict[str, Any]:
    names = {schema.python_class: name for name, schema in ESTIMATORS.items()}
    if type(model) not in names:
        raise TypeError(f"Only {', '.join(ESTIMATORS)} can be saved; got {type(model).__name__}.")
    check_is_fitted(model)
    schema, parameters = ESTIMATORS[names[type(model)]], model.get_params(deep=False)
    code = [name for name in CODE_PARAMETERS if not isinstance(parameters.get(name), str | None)]
    code += [name for name, value in parameters.items() if isinstance(value, np.random.RandomState)]
    fitted = {name: value for name, value in vars(model).items() if name.endswith("_")}
    return {
        "estimator": names[type(model)],
        "modules": [name for name in code if name in ("expert", "gate", "family")],
        "parameters": {name: value for name, value in parameters.items() if name not in code},
        "attributes": {name: fitted[attribute] for name, attribute in schema.attributes.items() if attribute in fitted},
        "extras": {name: value for name, value in fitted.items() if name not in schema.attributes.values()},
    }


def save(model: Any, path: str | Path) -> None:
    """Write a fitted estimator. If writing fails, an existing file stays unchanged.

    Args:
        model: The estimator. The parameters of a Flax module or of your own family are kept, but not its code, nor an
            Optax optimizer or a `RandomState`.
        path: The file.
    """
    encoder = Encoder()
    description = json.dumps(encoder.encode(_describe_model(model)))
    checksum = _compute_checksum(description, encoder.arrays)
    metadata = {"format": FORMAT_NAME, "version": str(VERSION), "model": description, "sha256": checksum}
    if is_writer():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(safetensors.numpy.save(encoder.arrays, metadata))


def is_model_file(path: str | Path) -> bool:
    """Return whether `path` has the header of a model file of any version."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("format") == FORMAT_NAME
    except safetensors.SafetensorError:
        return False


def _read_description(path: str | Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT_NAME:
                raise ValueError(f"{path} is a safetensors file, but not a moejax model.")
            if (version := metadata.get("version")) not in ("1", str(VERSION)):
                raise ValueError(f"{path} has format version {version}, newer than {VERSION}; upgrade moejax.")
            arrays = {name: np.array(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(f"{path} is truncated, or is not a moejax model ({error}).") from error
    text = metadata.get("model", "")
    if metadata.get("sha256") != (version_1.compute_checksum if version == "1" else _compute_checksum)(text, arrays):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    try:
        return version_1.read_description(text, arrays) if version == "1" else decode(json.loads(text), arrays)
    except (ValueError, KeyError) as error:
        raise ValueError(f"{path} is damaged: {error}.") from error


def load(path: str | Path, **modules: Any) -> Any:
    """Read a model that any version of `save` wrote. No code from the file is run.

    Args:
        path: The file.
        **modules: A model with Flax modules or your own family needs them again, as `expert=`, `gate=` or `family=`.

    Returns:
        The fitted estimator.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file {path}.")
    description = _read_description(path)
    if set(description["modules"]) != set(modules):
        raise ValueError(
            f"{path} needs exactly these objects passed to load: {description['modules']}; got {list(modules)}."
        )
    schema = ESTIMATORS[description["estimator"]]
    model = schema.python_class(**description["parameters"], **modules)
    model.__dict__.update({name: value for name, value in description["extras"].items() if name.endswith("_")})
    model.__dict__.update({schema.attributes[name]: value for name, value in description["attributes"].items()})
    return model
