"""Errors, checked settings and atomic writes, which need nothing else in Tapeloom."""
