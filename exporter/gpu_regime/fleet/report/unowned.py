"""What to make of time on a GPU that has no known owner."""

from collections.abc import Iterable

from msgspec.structs import replace

from gpu_regime.core.profile.records import Part, Profile, Sums
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.sums import added, scaled

# In the namespace's place, where the workload's is taken by a node or a file.
NO_OWNER = "(no owner)"


def add_parts(profile: Profile, parts: Iterable[tuple[Part, Sums]], place: str | None) -> None:
    """Idle time with no owner is unallocated. Work is somebody's, and goes under its `place`."""
    for whole in parts:
        for part, sums in _divided(*whole, place or "unknown"):
            before = profile.parts.get(part)
            profile.parts[part] = added(before, sums) if before else sums


def _divided(part: Part, sums: Sums, place: str) -> list[tuple[Part, Sums]]:
    if part.key.workload is not None:
        return [(part, sums)]
    idle = {label: each for label, each in sums.labels.items() if label.regime is Regime.IDLE}
    work = {label: each for label, each in sums.labels.items() if label not in idle}
    if not work:
        return [(part, sums)]
    somebodys = part._replace(key=part.key._replace(namespace=NO_OWNER, workload=place))
    if not idle:
        return [(somebodys, sums)]
    share = _energy_share(replace(sums, labels=idle), sums)
    return [
        (part, Sums(idle, scaled(sums.device, share))),
        (somebodys, replace(sums, labels=work, device=scaled(sums.device, 1 - share))),
    ]


def _energy_share(some: Sums, whole: Sums) -> float:
    def joules(sums: Sums) -> float:
        return sum(each.figures.get("power_watts", 0.0) for each in sums.labels.values())

    def seconds(sums: Sums) -> float:
        return sum(each.seconds for each in sums.labels.values())

    return joules(some) / joules(whole) if joules(whole) else seconds(some) / seconds(whole)
