"""Runs the fuzzers, and makes their seeds."""
