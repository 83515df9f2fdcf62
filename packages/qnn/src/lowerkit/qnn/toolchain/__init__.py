"""Qualcomm's SDK, backend, compiler and emulator."""
