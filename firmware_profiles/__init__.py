"""Settings for each class of device."""
