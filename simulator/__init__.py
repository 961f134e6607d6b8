"""What would happen on that cluster: loss, bytes, seconds and memory."""

from simulator.costs import *  # noqa: F403
from simulator.training import *  # noqa: F403
from simulator.workloads import *  # noqa: F403
