"""Conformance checks for whatever a plugin registers.

```python
from tapeloom import testing

def test_conformance():
    testing.check("my-distribution")
```
"""

from typing import TYPE_CHECKING

from tapeloom._plugins.registry import registry as _registry

if TYPE_CHECKING:
    from tapeloom_plugins.tools.conformance.comparing import ConformanceError as ConformanceError
    from tapeloom_plugins.tools.conformance.example import Example as Example
    from tapeloom_plugins.tools.conformance.example import Values as Values
    from tapeloom_plugins.tools.conformance.suite import check as check
    from tapeloom_plugins.tools.conformance.suite import checks as checks
else:
    __getattr__, __dir__ = _registry.namespace("testing")
