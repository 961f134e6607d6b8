"""What a method is, and how one rank runs it. Nothing here knows any method by name.

A method is written against `scheme`, `averager`, `rule`, `wire`, `state`, `shard` and `exchange`.
Before the first step, `tracing` lists each stage's messages and `plan` joins them into buckets,
which are sent together. `bundle` joins small tensors into flat buffers, which are computed
together. The `engine` then runs the stages that are due, under `supervision`, and `descent` moves
the weights.
"""
