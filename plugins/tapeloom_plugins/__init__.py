"""Tapeloom's built-in plugins. Reach them through `tapeloom`: these paths are not public."""
