"""The Winograd convolution kernel, its transforms and its run-time guard."""
