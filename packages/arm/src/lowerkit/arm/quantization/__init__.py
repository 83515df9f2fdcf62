"""The configuration of Arm's PT2E quantizer. Importing a module of this package requires the toolchain."""
