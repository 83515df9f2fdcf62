"""The rewrite engine, the rules that all vendors share, and the lowering flow."""

import lazy_loader

# Lazy, so that the command line can answer without importing torch. The names are in `__init__.pyi`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
