"""Matchers that inspect a graph and emit no nodes."""
