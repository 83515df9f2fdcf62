"""Legalization and optimization rules that are specific to Ethos-U and TOSA."""
