"""Passes for quantized models, which arrive as float operations between quantize and dequantize nodes."""
