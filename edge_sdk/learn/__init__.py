"""A gateway's part in improving the detector."""
