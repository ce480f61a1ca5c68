"""Calibration: data sets, activation statistics and clipping ranges."""
