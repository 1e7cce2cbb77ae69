"""Writing, reading, running and verifying `.tflite` files."""
