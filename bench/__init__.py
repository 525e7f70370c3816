"""Benchmarks, and the tools that they share with the tests."""
