"""Rewrites that several vendors use. Each module has the rules for one subject, and the pass that runs them."""
