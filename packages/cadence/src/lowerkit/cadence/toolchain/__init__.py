"""Adapters for ExecuTorch's Cadence tools: the memory planner, the reference kernels and the stock compiler."""
