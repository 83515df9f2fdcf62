"""Calibration data, accuracy metrics, quantization parameters and the PT2E calls."""
