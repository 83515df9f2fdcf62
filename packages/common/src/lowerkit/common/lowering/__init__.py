"""The vendor-independent flow from a model to a `.pte`."""
