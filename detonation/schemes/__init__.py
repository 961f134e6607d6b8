"""The built-in schemes. None of them calls `torch.distributed`: they yield collectives."""
