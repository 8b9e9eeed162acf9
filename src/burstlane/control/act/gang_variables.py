"""These variables tell a gang's members, and the launchers that they run, their ranks.

The engine adds MASTER_ADDR and MASTER_PORT, which only it knows.
"""

from burstlane.bridge.wireguard import INTERFACE
from burstlane.model.providers.provider import Provider
from burstlane.supervisor.network.addresses import CLOUD_INTERFACE


def gang_variables(
    *, nodes: int, rank: int, gpus: int, bridged: bool, provider: Provider | None
) -> dict[str, object]:
    """Return the variables of member `rank`, which has `gpus` GPUs, in a gang of `nodes`."""
    variables: dict[str, object] = {
        "RANK": rank,
        "NODE_RANK": rank,
        "GROUP_RANK": rank,
        "WORLD_SIZE": nodes,
        "NNODES": nodes,
        # torchrun reads the default of each of its flags from PET_<FLAG>.
        "PET_NNODES": nodes,
        "PET_NODE_RANK": rank,
        "PET_NPROC_PER_NODE": max(gpus, 1),
    }
    # Trainers take LOCAL_RANK to mean that a launcher has started every process. With one process
    # a node that is so, and Accelerate joins the gang only if it is set. With several GPUs it is
    # not, and Lightning would wait for ever for the processes that it was meant to start itself.
    if nodes > 1 and gpus <= 1:
        variables |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    if nodes > 1 and bridged:
        # NCCL would take the tunnel for a network like any other, and go by way of home.
        variables["NCCL_SOCKET_IFNAME"] = f"^{INTERFACE},lo,docker"
        # Gloo would take the host's name, which stands for the tunnel. It knows no exclusions.
        variables["GLOO_SOCKET_IFNAME"] = CLOUD_INTERFACE
    if nodes > 1 and provider:
        variables |= provider.gang_variables
    return variables
