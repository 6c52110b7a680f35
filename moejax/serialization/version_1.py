"""Reading format version 1, which moejax 0.1.0 wrote."""

import hashlib
import json
from typing import Any

import jax
import numpy as np

from moejax.core.standardizer import Standardizer
from moejax.serialization.codec import build_record, decode
from moejax.serialization.schema import ESTIMATORS

#: Version 1 records that differ from today's only in their names.
_RENAMED_RECORDS = {
    "Encoding": ("encoding", {}),
    "Gaussians": ("gmm", {}),
    "Layers": ("layers", {}),
    "Front": ("feature_transform", {"knee": "log_threshold", "centre": "mean", "scale": "std"}),
    "Scale": ("standardizer", {"centre": "mean", "spread": "std"}),
    "Sums": ("speaker_statistics", {}),
    "Voice": ("speaker_model", {"sums": "statistics"}),
}
_RENAMED_ATTRIBUTES = {"voices_": "speakers", "centres_": "centers", "spreads_": "scales"}


def compute_checksum(description: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _convert_feature_map(standardizer: Standardizer) -> Any:
    return build_record("feature_map", {"standardizer": standardizer, "indices": np.arange(len(standardizer.mean))})


def _convert_network(fields: dict[str, Any]) -> Any:
    membership = fields["membership"]
    unit_classes = {
        "labels": membership.argmax(1).astype(np.int32),
        "n_classes": membership.shape[1],
        "fractions": membership,
    }
    renamed = {
        "front": "transform",
        "plain": "layers",
        "average": "average_nodes",
        "matched": "matched_readout",
        "iterations": "n_iterations",
    }
    kept = {renamed.get(name, name): value for name, value in fields.items() if name != "membership"}
    return build_record("network", kept | {"unit_classes": build_record("unit_classes", unit_classes)})


def _build_record(tag: str, fields: dict[str, Any]) -> Any:
    match tag:
        case "Scaling":
            return build_record(
                "scaling", fields | {name: _convert_feature_map(fields[name]) for name in ("x", "gate_x")}
            )
        case "Population":
            prior = {
                "basis": fields["basis"],
                "speaker_variance_ratio": fields["own_share"],
                "effective_sample_ratio": fields["row_worth"],
            }
            population = {
                "prior": build_record("speaker_prior", prior),
                "vectors": fields["vectors"],
                "word_list_counts": fields["quota"],
            }
            return build_record("speaker_population", population)
        case "Network":
            return _convert_network(fields)
    new_tag, renamed = _RENAMED_RECORDS[tag]
    return build_record(new_tag, {renamed.get(name, name): value for name, value in fields.items()})


def _convert_expert_params(params: dict[str, Any], module_names: list[str]) -> dict[str, Any]:
    """Move `log_scale` under `family`, and remove the level `copies` above a Flax module's parameters."""
    converted = {"family": {"log_scale": params["log_scale"]} if "log_scale" in params else {}}
    for key, parameter in (("experts", "expert"), ("gate", "gate")):
        if key in params:
            converted[key] = params[key]["copies"] if parameter in module_names else params[key]
    return converted


def _check_dtypes(description: list, arrays: dict[str, np.ndarray]) -> None:
    """The checksum did not cover dtypes. Every array but labels and column positions was floating-point."""
    fitted = {name: value for name, value in description[3]["dict"].items() if name not in ("classes_", "units_")}
    is_array_reference = lambda value: isinstance(value, dict) and isinstance(value.get("array"), int)  # noqa: E731
    for value in jax.tree.leaves(fitted, is_array_reference):
        if is_array_reference(value) and arrays[str(value["array"])].dtype not in (np.float32, np.float64):
            raise ValueError(f"array {value['array']} has dtype {arrays[str(value['array'])].dtype}")


def read_description(text: str, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return a version 1 description in the decoded form of the current version."""
    estimator, module_names, parameters, fitted = description = json.loads(text)
    _check_dtypes(description, arrays)
    attributes, extras, schema = {}, {}, ESTIMATORS[estimator]
    for name, value in decode(fitted, arrays, _build_record).items():
        stored_name = _RENAMED_ATTRIBUTES.get(name, name.removesuffix("_"))
        if stored_name in schema.attributes:
            attributes[stored_name] = value
        else:
            extras[name] = value
    if "params" in attributes:
        attributes["params"] = _convert_expert_params(attributes["params"], module_names)
    defaults = {"is_weighted": False, "adapted_groups": [], "n_aliased_parameters": 0}
    attributes = {name: value for name, value in defaults.items() if name in schema.attributes} | attributes
    parameters = decode(parameters, arrays, _build_record)
    return {
        "estimator": estimator,
        "modules": module_names,
        "parameters": parameters,
        "attributes": attributes,
        "extras": extras,
    }
