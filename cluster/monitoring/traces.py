"""Makes an OpenTelemetry trace of each request, from the facts of its log line."""

from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# OpenTelemetry's own names for some facts. The others are put under `lorafleet.`.
_NAMES = {
    "method": "http.request.method",
    "path": "url.path",
    "status": "http.response.status_code",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class Traces:
    """Sends traces to a collector from a thread of its own, so that no request waits for it."""

    def __init__(self, endpoint: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        named = Resource({"service.name": "lorafleet"})
        given = Resource.create()  # from OTEL_* variables
        unnamed = str(given.attributes["service.name"]).startswith("unknown_service")
        self._provider = TracerProvider(resource=given.merge(named) if unnamed else given)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("lorafleet")

    def add(
        self, name: str, headers: Mapping[str, str], began: float, facts: Mapping[str, Any]
    ) -> str:
        """Records a request that began at that Unix time and has ended. Returns its trace's id."""

        def at(seconds: float) -> int:
            return int((began + seconds) * 1e9)

        span = self._tracer.start_span(
            name,
            TraceContextTextMapPropagator().extract(headers),
            trace.SpanKind.SERVER,
            {_NAMES.get(fact, f"lorafleet.{fact}"): value for fact, value in facts.items()},
            start_time=at(0),
        )
        if facts["status"] >= 500 or (facts["status"] < 400 and "error" in facts):
            span.set_status(trace.StatusCode.ERROR)
        within, start = trace.set_span_in_context(span), 0.0
        for phase, end in _phases(facts):
            end = max(start, end)
            self._tracer.start_span(phase, within, start_time=at(start)).end(at(start := end))
        span.end(at(facts["seconds"]))
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()


def _phases(facts: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yields each phase of a generation, with the second of the request at which it ended."""
    if "first_token_seconds" in facts and "queue_seconds" in facts:
        end = 0.0
        for phase in ("prepare", "load", "queue"):
            yield phase, (end := end + facts[f"{phase}_seconds"])
        yield "prefill", facts["first_token_seconds"]
        yield "decode", facts["seconds"]
