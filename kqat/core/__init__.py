"""What every other package stands on: errors, files, targets, numerics and the two Keras."""
