"""The public calls that put the other packages together."""
