"""Maintenance scripts. The benchmarks and the tests import some of them."""
