"""Conformance checks for whatever a plugin registers.

```python
from tapeloom import testing

def test_conformance():
    testing.check("my-distribution")
```
"""

from tapeloom._plugins.registry import registry as _registry

__getattr__, __dir__ = _registry.namespace("testing")
