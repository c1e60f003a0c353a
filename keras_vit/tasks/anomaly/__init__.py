"""Anomaly detection: a model of normal images alone scores how unlike them another is."""
