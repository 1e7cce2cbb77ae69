"""Rewriting the graph into the operators and grids that integer runtimes have."""
