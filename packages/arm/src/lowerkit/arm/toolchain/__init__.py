"""The partitioner, Vela and the TOSA reference model. Importing a module of this package requires the toolchain."""
