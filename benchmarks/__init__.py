"""Benchmarks of lowerkit against the installed stock ExecuTorch, measured in the same run."""
