"""What `inspect` reports. It comes from a snapshot's plain data, so it needs no plugins."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom.extend import registry

_COMPONENT_KEYS = {"kind", "provider", "name", "version", "settings"}


def facts(snapshot: tl.Snapshot) -> dict[str, Any]:
    """Return what `inspect` reports."""
    graph = snapshot.get("graph", {})
    parameters = _parameters(snapshot)
    return {
        "checkpoint": snapshot.get("run"),
        "dtype": snapshot.get("dtype"),
        "inputs": graph.get("inputs", []),
        "outputs": list(graph.get("outputs", [])),
        "nodes": [
            {
                "name": node["name"],
                "layer": node["layer"]["name"],
                "provider": node["layer"]["provider"],
                "settings": _without_contents(node["layer"]["settings"]),
                "inputs": [name for name in node["inputs"] if name],
            }
            for node in graph.get("nodes", [])
        ],
        "parameters": parameters,
        "parameter_count": sum(entry["size"] for entry in parameters),
        "trainable_count": sum(entry["size"] for entry in parameters if entry["trainable"]),
        "training": _training(snapshot) if "trainer" in snapshot else None,
        "metadata": _without_contents(snapshot.get("metadata", {})),
        "missing_plugins": _missing_plugins([graph, snapshot.get("trainer", {}).get("settings")]),
        "problems": list(snapshot.get("problems", [])),
    }


def _parameters(snapshot: tl.Snapshot) -> list[dict[str, Any]]:
    declared = snapshot.get("graph", {}).get("parameters", {})
    # A run's plan may freeze parameters. Those that it trains are the ones with optimizer state.
    trained = {name for table in snapshot.get("optimizer", {}).values() for name in table}
    entries = []
    stored = snapshot.get("parameters", {})
    for name in [name for name in {**declared, **stored} if name in stored]:
        array = stored[name]
        flags = declared.get(name, {"trainable": True, "statistic": False})
        trainable = name in trained if trained else flags["trainable"] and not flags["statistic"]
        entries.append(
            {
                "name": name,
                "shape": list(array.shape),
                "dtype": array.dtype.name,
                "size": array.size,
                "trainable": bool(trainable),
                "statistic": bool(flags["statistic"]),
            }
        )
    return entries


def _training(snapshot: tl.Snapshot) -> dict[str, Any]:
    trainer = snapshot["trainer"]
    progress, settings = trainer["progress"], trainer["settings"]
    summary = {
        "steps": progress.get("steps", 0),
        "epochs": progress.get("epochs", 0),
        **{key: settings.get(key) for key in ("loss", "optimizer", "schedule")},
        "last_record": (progress.get("history") or [None])[-1],
        "kept_weights": list(snapshot.get("kept", {})),
        "environment": trainer["environment"],
    }
    return _without_contents(summary)  # type: ignore[no-any-return]


def _without_contents(value: object) -> Any:
    """Replace arrays and components with short descriptions. `inspect` never loads arrays."""
    if isinstance(value, np.ndarray):
        return f"array(shape={value.shape}, dtype={value.dtype})"
    if isinstance(value, Mapping):
        plain = {key: _without_contents(item) for key, item in value.items()}
        return call_text(plain["name"], plain["settings"]) if _is_component(value) else plain
    return list(map(_without_contents, value)) if isinstance(value, list | tuple) else value


def call_text(name: str, settings: Mapping[str, object]) -> str:
    """Return a component as a call, `Dense(units=4)`, omitting settings of None or False."""
    shown = (f"{k}={v}" for k, v in settings.items() if v is not None and v is not False)
    return f"{name}({', '.join(shown)})"


def _is_component(value: Mapping[str, object]) -> bool:
    return value.keys() == _COMPONENT_KEYS and isinstance(value["settings"], Mapping)


def _components(value: object) -> Iterator[tuple[str, str, str]]:
    if isinstance(value, Mapping):
        if _is_component(value):
            yield value["kind"], value["provider"], value["name"]
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from _components(item)


def _missing_plugins(sections: list[object]) -> list[str]:
    """Describe each component that no installed plugin provides, without importing any."""
    return [
        f"{name} ({kind}) needs the distribution {provider!r}"
        for kind, provider, name in dict.fromkeys(_components(sections))
        if not any((e.provider, e.name) == (provider, name) for e in registry.entries(kind))
    ]
