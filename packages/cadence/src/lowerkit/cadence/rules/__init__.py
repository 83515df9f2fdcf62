"""The legalization and optimization rules of the Cadence pipelines."""
