# Shows the built-ins to type checkers. Written by tests/test_public_surface.py.
from tapeloom_plugins.training.sources.streams import Streams as Streams
