"""Training that goes on while nodes come and go. docs/guides/elastic.md describes it.

From the outside in: `optimizer` hands each step to `membership`, which tries it on a `link` and
takes it back with `undo` if a member is lost. The `gate` then finds who is left, from the cards
that each node's `pulse` posts at the `rendezvous`, and `handover` brings newcomers up to date.
"""
