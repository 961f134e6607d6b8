"""The real driver: `torch.distributed`, FSDP2 and Distributed Checkpoint."""
