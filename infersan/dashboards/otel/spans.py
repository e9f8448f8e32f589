"""Steps and violations as spans, on providers of our own."""

from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Link, StatusCode, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import infersan
from infersan.dashboards.otel import exporters
from infersan.records import Violation

MOST_REQUESTS = 128
LONGEST_ID = 256
LONGEST_TEXT = 4096
_VIOLATION_BATCHING = 4096, 200, 512  # the queue, the delay in milliseconds, and the batch


class Spans:
    """Violations have a queue of their own, so that steps cannot crowd them out."""

    def __init__(self, protocols: list[str], resource: Resource) -> None:
        def provider(*batching: Any) -> TracerProvider:
            # Steps are sampled before they come here, so that the others cost nothing.
            made = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
            for protocol in protocols:
                exporter = exporters.create("TRACES", protocol)
                made.add_span_processor(BatchSpanProcessor(exporter, *batching))
            return made

        self._providers = provider(*_VIOLATION_BATCHING), provider()
        self._violations, self._steps = (
            each.get_tracer("infersan", infersan.__version__) for each in self._providers
        )

    def step(self, start: int, end: int, facts: Mapping[str, Any]) -> None:
        span = self._steps.start_span(
            "infersan.step", Context(), attributes=_named(facts), start_time=start
        )
        span.end(end)

    def violation(self, violation: Violation, parents: Mapping[str, str]) -> None:
        """`parents`: the traceparent header of each affected request that came with one."""
        facts = {
            "violation.id": violation.id,
            "rule": violation.invariant,
            "severity": violation.severity,
            "run": violation.run,
            "engine": violation.engine,
            "step": violation.step,
            "ranks": violation.ranks,
            "action": violation.action,
            "requests": [_text(name, LONGEST_ID) for name in violation.requests[:MOST_REQUESTS]],
            "request_count": violation.request_count,
            "expected": _text(violation.expected),
            "actual": _text(violation.actual),
            "details": [_text(line) for line in violation.details],
            **({} if violation.escaped is None else {"tokens_escaped": violation.escaped}),
            "fix": violation.fix,
        }
        span = self._violations.start_span(
            "infersan.violation",
            Context(),
            attributes={"error.type": violation.invariant, **_named(facts)},
            links=list(_links(parents))[:MOST_REQUESTS],
            start_time=violation.time,
        )
        span.set_status(StatusCode.ERROR, _text(violation.message))
        span.end(violation.time)

    def flush(self) -> None:
        """Blocks for as long as the collector takes."""
        for provider in self._providers:
            provider.force_flush()


def _links(parents: Mapping[str, str]) -> Iterator[Link]:
    for name, header in parents.items():
        context = TraceContextTextMapPropagator().extract({"traceparent": header}, Context())
        if (parent := get_current_span(context).get_span_context()).is_valid:
            yield Link(parent, {"infersan.request": _text(name, LONGEST_ID)})


def _named(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {f"infersan.{name}": value for name, value in facts.items()}


def _text(text: str, longest: int = LONGEST_TEXT) -> str:
    """A client's id may hold a lone surrogate, for which protobuf would refuse the whole batch."""
    return text[:longest].encode(errors="replace").decode()
