"""Support code for the nox sessions and the MkDocs build."""
