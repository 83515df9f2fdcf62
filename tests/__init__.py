"""A regular package, because tosa-tools installs a top-level `tests` package that shadows a namespace package."""
