"""What `auto_quantize` measures, and how it chooses from that."""
