"""The base classes that plugins implement, besides the layer."""
