"""Choosing widths, equalization and float layers, given what each costs in a file."""
