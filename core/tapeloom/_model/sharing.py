"""What a model says about its training data once it leaves its run folder."""

from typing import Any

from tapeloom._plugins.registry import registry


def shareable(metadata: dict[str, object]) -> dict[str, Any]:
    """Return a model's metadata without what its task kept of single rows of the training data.

    A task that describes itself in `metadata[KEY]` offers the service `shareable_KEY` for this.
    """
    for entry in registry.entries("services", third_party=False):
        task = entry.name.removeprefix("shareable_")
        if task != entry.name and task in metadata:
            metadata = entry.load()(metadata)
    return metadata
