"""The methods. None of them calls `torch.distributed`: they yield collectives to a driver."""
