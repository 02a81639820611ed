"""Guesses a pod's workload and revision from the way in which each controller names its pods."""

import re
from typing import NamedTuple

# Kubernetes leaves vowels and look-alike digits out of the names that it makes up, so a word such
# as "serve" is never one. A ReplicaSet's hash has an even smaller alphabet.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
_HASH = "[bcdf4-9]"
_ANY_HASH = rf"{_RANDOM}{{8,10}}|{_HASH}{{6,7}}|(?=\d*[a-f])[0-9a-f]{{8,10}}"
# A CronJob names each Job for the minute since 1970 at which it was due. No date is one.
_DUE_MINUTE = r"(?:2[5-9]|3\d)\d{6}"
_NAME = "(?P<name>.+)"
# Dynamo's operator ends a Deployment's name with its own hash of the workers. A date is not one.
_DYNAMO = rf"{_NAME}-(?!20[2-4]\d[01]\d[0-3]\d)(?P<revision>[0-9a-f]{{8}})"
# KubeRay makes a RayCluster for each rollout of a service. Older releases add "-raycluster".
_RAY_CLUSTER = rf"{_NAME}(?<!-raycluster)(-raycluster)?-(?P<revision>{_RANDOM}{{5}})"
_PODS = (
    rf"{_NAME}-{_DUE_MINUTE}(-\d+)?-\w{{5}}",  # CronJob
    rf"{_NAME}-(?P<revision>\d{{5}})-deployment-({_ANY_HASH})-\w{{5}}",  # Knative
    rf"{_DYNAMO}-({_ANY_HASH})-\w{{5}}",
    rf"{_RAY_CLUSTER}-(head(-\w{{5}})?|(.+-worker|worker-.+)-{_RANDOM}{{5}})",
    rf"{_NAME}-(?P<revision>{_ANY_HASH})-\w{{5}}",  # Deployment
    # A name is cut to 58 characters before its random end is added.
    rf"(?=.{{63}}$){_DYNAMO}(-{_HASH}{{0,10}})?{_RANDOM}{{5}}",
    rf"(?=.{{63}}$){_NAME}-(?P<revision>{_HASH}{{1,10}}){_RANDOM}{{5}}",
    rf"{_NAME}-(master|worker|launcher)-\d{{1,4}}",  # Kubeflow
    rf"{_NAME}-{_RANDOM}{{5}}",  # Job, DaemonSet
    rf"{_NAME}-\d{{1,4}}",  # StatefulSet
)
_OWNERS = {
    "ReplicaSet": (
        rf"{_NAME}-(?P<revision>\d{{5}})-deployment-({_ANY_HASH})",
        rf"{_DYNAMO}-({_ANY_HASH})",
        rf"{_NAME}-(?P<revision>{_ANY_HASH})",
    ),
    "RayCluster": (_RAY_CLUSTER,),
    "Job": (rf"{_NAME}-{_DUE_MINUTE}",),
}


class WorkloadName(NamedTuple):
    name: str
    revision: str | None = None


def workload_of_pod(pod: str) -> WorkloadName:
    return _first_match(_PODS, pod)


def workload_of_controller(kind: str, name: str) -> WorkloadName:
    """From the object that owns a pod, such as a ReplicaSet."""
    return _first_match(_OWNERS.get(kind, ()), name)


def _first_match(patterns: tuple[str, ...], name: str) -> WorkloadName:
    for pattern in patterns:
        if found := re.fullmatch(pattern, name, re.ASCII):
            return WorkloadName(found["name"], found.groupdict().get("revision"))
    return WorkloadName(name)
