# Shows the built-ins to type checkers. Written by tests/test_public_surface.py.
from tapeloom_plugins.tools.conformance.comparing import ConformanceError as ConformanceError
from tapeloom_plugins.tools.conformance.example import Example as Example
from tapeloom_plugins.tools.conformance.example import Values as Values
from tapeloom_plugins.tools.conformance.suite import check as check
from tapeloom_plugins.tools.conformance.suite import checks as checks
