"""The report's data, text tables and HTML page. It takes data, never a `Vendor`, `Compiled` or `Lowered`."""
