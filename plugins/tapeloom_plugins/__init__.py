"""Tapeloom's built-in plugins. Reach them through `tapeloom`: these paths are not public."""

# An old pickle may name a plugin's module first, and it is the core that knows where that moved.
import tapeloom  # noqa: F401
