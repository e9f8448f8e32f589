"""What `infersan doctor` looks at. A section is a function from a `Case` to a `Section`."""

from collections.abc import Callable

from infersan.doctor import engine, environment, gpus, invariance
from infersan.doctor.section import Case, Section

SECTIONS: dict[str, Callable[[Case], Section]] = {
    "engine": engine.release,
    "plugin": environment.plugin,
    "settings": environment.variables,
    "hooks": engine.hooks,
    "selftest": engine.selftest,
    "defects": engine.defects,
    "invariance": invariance.policy,
    "topology": gpus.links,
    "placement": gpus.placement,
    "nccl": gpus.nccl,
}
