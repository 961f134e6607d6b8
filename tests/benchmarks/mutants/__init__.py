"""Measures the conformance kit by the share of small changes to the source that it catches."""
