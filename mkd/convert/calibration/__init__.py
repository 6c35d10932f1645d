"""Calibration: INT4 rounding and KV scales fitted to a sample of text, a layer at a time."""
