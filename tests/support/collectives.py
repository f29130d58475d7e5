"""Count the collective operations that a process issues."""

import torch.distributed as dist


def get_collective_count():
    """Return the number of collectives issued so far on the default process group."""
    return dist.group.WORLD._get_sequence_number_for_group()
