"""Reading and checking the JSON that MNN's `transformer` takes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import tapeloom as tl
from tapeloom.extend import checked, suggest

Settings: TypeAlias = Mapping[str, Any]
Config: TypeAlias = Settings | str | os.PathLike[str]

_NAMES = tuple[str, ...]
# A dict stands for an object with those keys, or with any key where it has `str`, and a list
# for an array of its one item.
_SCHEMA: dict[object, object] = {
    "Train": Any,
    "Loss": {"op": str},
    "Shape": {str: tuple[tl.Positive[int], ...]},
    "BatchNorm": {"momentum": tl.NonNegative[float]},
    "Optimizer": {
        "type": Literal["SGD", "ADAM"],
        "OnlyUpdateOps": _NAMES,
        "NoUpdateOps": _NAMES,
        "StopBackPropOps": _NAMES,
        "FixAsConstOps": _NAMES,
        "ParameterOptConfig": [{"WeightNames": _NAMES, "LrName": str}],
    },
}


def read_config(config: Config) -> Settings:
    """Return a configuration, given as a dict or a path, or say everything that is wrong in it."""
    where, content = "The configuration", config
    if not isinstance(config, Mapping):
        where = str(config)
        try:
            content = json.loads(Path(config).read_bytes())
        except OSError as error:
            raise tl.FileError(f"Cannot read {config}: {error.strerror or error}.") from error
        except (ValueError, RecursionError) as error:
            raise tl.FileError(f"{config} is not valid JSON: {error}.") from error
    if problems := _problems(content, _SCHEMA, ""):
        raise tl.UsageError(f"{where} cannot be used. {' '.join(problems)}")
    return dict(content)  # type: ignore[arg-type]


def _problems(value: object, schema: object, path: str) -> list[str]:
    if isinstance(schema, list):
        if not isinstance(value, list | tuple):
            return [f"{path} must be a list, but is {value!r}."]
        return [problem for item in value for problem in _problems(item, schema[0], path)]
    if not isinstance(schema, dict):
        try:
            checked(path, value, schema)
        except tl.UsageError as error:
            return [str(error)]
        return []
    if not isinstance(value, Mapping):
        return [f"{path or 'It'} must be a JSON object, but is {value!r}."]
    problems = []
    for key, item in value.items():
        inner = f"{path}.{key}".removeprefix(".")
        if key in schema or str in schema:
            problems += _problems(item, schema.get(key, schema.get(str)), inner)
        else:
            problems.append(f"There is no key {inner!r}. {suggest(str(key), schema)}")
    return problems
