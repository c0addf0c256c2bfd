"""Calibration, scales, and the QDQ graph. The search chooses the precisions."""
