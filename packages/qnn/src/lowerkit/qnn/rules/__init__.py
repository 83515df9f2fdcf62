"""Legalization and optimization rules for the HTP."""
