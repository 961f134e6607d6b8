"""Fitting a cluster to measured collectives: nccl-tests logs, or the probe's."""
