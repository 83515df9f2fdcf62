"""Differential testing: programs are generated from a grammar, lowered, and compared with a reference."""
