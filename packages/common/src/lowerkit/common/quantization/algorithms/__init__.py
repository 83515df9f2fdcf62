"""Program-level quantization algorithms, each under its name in the literature."""
