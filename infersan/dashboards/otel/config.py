"""Which exporters the OTEL_* variables ask for. Imports none of the SDK.

The SDK reads the variables itself. They are first put right where it would refuse a value that the
specification allows, or stop at a wrong one. A wrong value is warned of, and never quoted.
"""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit

OTLP = "OTEL_EXPORTER_OTLP_"
TRACES_ENDPOINT = f"{OTLP}TRACES_ENDPOINT"
GRPC, HTTP = "grpc", "http/protobuf"
DEFAULT_SHARE = 0.01
_SIGNALS = "TRACES", "METRICS"
# By a pattern of names: the pattern of a right value, and that in words.
_RIGHT = {
    f"{OTLP}.*PROTOCOL": (f"{GRPC}|{HTTP}", f"{GRPC} or {HTTP}"),
    f"{OTLP}.*COMPRESSION": ("gzip|deflate|none", "gzip, deflate or none"),
    f"{OTLP}.*TIMEOUT": (r"(?=.*[1-9])\d{0,9}(\.\d*)?", "a positive number"),
    "OTEL_(BSP|METRIC_EXPORT)_.*": (r"[1-9]\d{0,8}", "a whole number from 1 to 999999999"),
    "OTEL_TRACES_SAMPLER": (
        "(parentbased_)?(always_on|always_off|traceidratio)",
        "always_on, always_off or traceidratio, with or without parentbased_",
    ),
    "OTEL_TRACES_SAMPLER_ARG": (r"[01]|1\.0*|0?\.\d+|\d(\.\d+)?e-0?[1-9]", "a number from 0 to 1"),
}


@dataclass(frozen=True)
class Config:
    traces: list[str]  # GRPC or HTTP, "console", or both
    metrics: list[str]
    share: float  # of the steps that get a span
    variables: dict[str, str] = field(repr=False)  # all the OTEL_* that the SDK is to see


def is_wanted(environ: Mapping[str, str]) -> bool:
    variables = _given(environ)
    is_disabled = variables.get("OTEL_SDK_DISABLED", "").lower() == "true"
    return not is_disabled and any(_names(variables, signal) for signal in _SIGNALS)


def read(environ: Mapping[str, str]) -> tuple[Config | None, list[str]]:
    """None if nothing is to be exported; and the warnings."""
    if not is_wanted(environ):
        return None, []
    variables, warnings = _given(environ), []
    for names, (right, words) in _RIGHT.items():
        for name in [name for name in variables if re.fullmatch(names, name)]:
            if re.fullmatch(right, value := variables.pop(name).lower()):
                variables[name] = value
            else:
                warnings.append(f"{name} must be {words}; it is ignored")
    # The SDK refuses a batch that is larger than the queue, even its default one.
    queue, batch = "OTEL_BSP_MAX_QUEUE_SIZE", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE"
    variables[batch] = min(variables.get(queue, "2048"), variables.get(batch, "512"), key=int)
    traces, metrics = (_exporters(variables, signal, warnings) for signal in _SIGNALS)
    share = _share(variables, has_wrong_value=any("SAMPLER" in each for each in warnings))
    config = Config(traces, metrics, share, variables) if traces or metrics else None
    return config, list(dict.fromkeys(warnings))


def option(variables: Mapping[str, str], signal: str, name: str) -> str:
    return variables.get(f"{OTLP}{signal}_{name}") or variables.get(OTLP + name, "")


def _given(environ: Mapping[str, str]) -> dict[str, str]:
    """Env files hand over quotes and padding verbatim, and the SDK takes empty for a value."""
    ours = (name for name in environ if name.startswith("OTEL_"))
    return {name: text for name in ours if (text := environ[name].strip().strip("\"'").strip())}


def _names(variables: Mapping[str, str], signal: str) -> set[str]:
    default = "otlp" if option(variables, signal, "ENDPOINT") else ""
    names = set(re.findall(r"[^,\s]+", variables.get(f"OTEL_{signal}_EXPORTER", default).lower()))
    return set() if "none" in names else names


def _share(variables: Mapping[str, str], *, has_wrong_value: bool) -> float:
    """A step has no parent span, so a parent-based sampler is its root sampler."""
    sampler = variables.get("OTEL_TRACES_SAMPLER", "")
    if "always" in sampler:
        return float(sampler.endswith("on"))
    given = variables.get("OTEL_TRACES_SAMPLER_ARG", 1 if sampler else DEFAULT_SHARE)
    return DEFAULT_SHARE if has_wrong_value else float(given)


def _exporters(variables: dict[str, str], signal: str, warnings: list[str]) -> list[str]:
    names = _names(variables, signal)
    if names - {"otlp", "console"}:
        warnings.append(f"OTEL_{signal}_EXPORTER must be otlp, console or none; others are ignored")
    found = ["console"] if "console" in names else []
    try:
        return [_otlp(variables, signal), *found] if "otlp" in names else found
    except ValueError:
        own = f"{OTLP}{signal}_ENDPOINT"
        name = own if own in variables else f"{OTLP}ENDPOINT"
        warnings.append(f"{name} must be a URL such as http://host:4318; nothing is sent there")
        return found


def _otlp(variables: dict[str, str], signal: str) -> str:
    """Sets the signal's own variables, and returns its protocol."""
    own, protocol = f"{OTLP}{signal}_", option(variables, signal, "PROTOCOL")
    # The specification means milliseconds, and Python's SDK, which vLLM uses, seconds.
    if (timeout := float(option(variables, signal, "TIMEOUT") or 0)) >= 100:
        variables[f"{own}TIMEOUT"] = str(timeout / 1000)
    if not (endpoint := option(variables, signal, "ENDPOINT")):
        return protocol or HTTP
    url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    usual = GRPC if url.port == 4317 or url.scheme == "grpc" else HTTP
    if url.scheme not in ("", "http", "https", "grpc") or not url.hostname:
        raise ValueError
    credentials, _, host = url.netloc.rpartition("@")
    if credentials:  # gRPC would take them for a part of the host's name
        token = base64.b64encode(unquote_to_bytes(credentials)).decode()
        others = option(variables, signal, "HEADERS")
        variables[f"{own}HEADERS"] = f"authorization=Basic%20{token},{others}"
    url = url._replace(scheme=url.scheme.replace("grpc", "http"), netloc=host)
    if (protocol := protocol or usual) == GRPC:
        url = url._replace(path="", query="")
    else:
        path = f"{url.path.rstrip('/')}/v1/{signal.lower()}"
        url = url._replace(scheme=url.scheme or "http")
        url = url if f"{own}ENDPOINT" in variables else url._replace(path=path)
    variables[f"{own}ENDPOINT"] = url.geturl().removeprefix("//")
    return protocol
