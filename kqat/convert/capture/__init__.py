"""Tracing a Keras model into one flat graph."""
