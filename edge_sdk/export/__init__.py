"""Float weights to a calibrated int8 model."""
