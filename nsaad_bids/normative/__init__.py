"""Normative statistics of the controls, and anomaly maps relative to them."""
