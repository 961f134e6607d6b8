"""Answers for people: predictions, sweeps, plans and timelines."""
