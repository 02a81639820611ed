"""What the traffic on a GPU's links says that it waits for. Rates are in bytes a second."""

from typing import NamedTuple

from gpu_regime.core.regime.records import Evidence, LatencyCause

# Well-fed data-parallel training moves 1-8 GB/s over NVLink, and tensor-parallel training 50.
BUSY_NVLINK_RATE = 10e9
# A GPU that moves this much over NVLink reaches the node's other GPUs that way, and not over PCIe.
USED_NVLINK_RATE = 0.1e9
# Kernel launches and input batches move up to 0.4 GB/s, and collectives over PCIe 2-13.
BUSY_PCIE_RATE = 1e9
# A collective sends about as much as it receives. A copy has only its requests going the other
# way, which are a seventh of it or less.
ONE_WAY_RATIO = 7.0


class BusyLink(NamedTuple):
    cause: LatencyCause
    link: str
    rate: float


def busy_link(evidence: Evidence) -> BusyLink | None:
    nvlink, c2c = evidence.nvlink_rate or 0.0, evidence.c2c_rate or 0.0
    if nvlink >= BUSY_NVLINK_RATE:
        return BusyLink(LatencyCause.COMMUNICATION, "NVLink", nvlink)
    if c2c >= BUSY_NVLINK_RATE:
        return BusyLink(LatencyCause.TRANSFERS, "the link to the CPU", c2c)
    rates = [r for r in (evidence.pcie_receive_rate, evidence.pcie_transmit_rate) if r is not None]
    if not rates or max(rates) < BUSY_PCIE_RATE:
        return None
    with_host = nvlink >= USED_NVLINK_RATE or max(rates) >= ONE_WAY_RATIO * min(rates)
    if len(rates) == 1 and nvlink < USED_NVLINK_RATE:
        return None  # one direction alone cannot tell a copy from a collective
    return BusyLink(
        LatencyCause.TRANSFERS if with_host else LatencyCause.COMMUNICATION, "PCIe", max(rates)
    )
