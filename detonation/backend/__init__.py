"""The real driver, which runs a scheme on `torch.distributed` and FSDP2.

Start with `preparation`, whose `prepare` sets a run up, and then read `optimizer`, which steps it.

- Setting up. `mesh` starts the process group, through `rendezvous`, and `shutdown` ends it.
  `groups` reads the parameter groups. `blocks` chooses what FSDP gathers at a time, `sharding`
  applies FSDP, and `gathering` mends its hooks. `precision`, `recomputation` and `materialise`
  serve the options for 16-bit compute, activation checkpointing and the meta device.
- Stepping. `runner` connects the engine to the parameters. For that, `assignment` gives each
  tensor its scheme, and `placement` finds its local shard. `transport` carries out the engine's
  collectives, and `stopwatch` times the step.
- Keeping replicas equal. `replication` compares and averages tensors across ranks, and `consensus`
  puts the means into a model. `generators` sets the ranks' random numbers apart.
- Catching mistakes. `agreement` checks that all ranks state the same `facts`. `ddp` refuses a DDP
  wrapper, and `hazards` notices other silent faults.
- Saved state. `state_dicts` checks it, `former_kinds` fills in what old formats lack, and
  `resharding` moves it to another layout. `internals` is all that the packages `checkpoint` and
  `integrations` may use of an optimizer's private side.
- Nodes that come and go. The folder `elastic` has that, and `member_log` records who took part.
"""
