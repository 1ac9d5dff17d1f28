"""Reading a quantized file as the float32 network that it stands for, and storing weights again.

Integer weights become floats, and integer operators become their float forms. Values between the
operators are no longer rounded, which would leave no gradient. They are still clipped to their
range, because quantizers drop a ReLU whose work the range does.
"""
