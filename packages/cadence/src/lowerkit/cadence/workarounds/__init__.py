"""One rule for each defect in Cadence's toolchain. An operator that merely lacks a kernel is handled in `rules`.

The ExecuTorch wheels contain no C++ kernels. Defects in those are known from their source, and each has a check in
`legality`, so `require_legal` rejects the graph when its workaround is disabled.
"""
