"""The built-in operators. Each function takes an `Operator` and returns its output values."""
