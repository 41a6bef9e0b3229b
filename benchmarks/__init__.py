"""Benchmarks of accuracy, speed and fault tolerance. Run each as ``python -m benchmarks.NAME --help``."""
