"""Post-training quantization: calibration, and the choice of a scheme for each layer of an optimized graph."""
