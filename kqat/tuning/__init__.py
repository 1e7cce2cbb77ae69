"""Making a quantized model more accurate: calibration, rounding, distillation, BN statistics."""
