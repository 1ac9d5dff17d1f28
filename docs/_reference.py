"""Shows the built-ins, which the namespaces import only for type checkers, in the API reference."""

from typing import Any

import griffe


class ShowBuiltIns(griffe.Extension):
    """Makes an import from a plugin a public member of its module."""

    def on_alias_instance(self, *, alias: griffe.Alias, **_: Any) -> None:
        """Mark one import."""
        if not alias.runtime and alias.target_path.startswith("tapeloom_plugins."):
            alias.public = True
