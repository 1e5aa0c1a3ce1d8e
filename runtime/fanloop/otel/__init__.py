"""OpenTelemetry spans and metrics. docs/opentelemetry.md is the guide."""

from ._queues import QueueMetrics
from ._tracing import Tracing

__all__ = ["QueueMetrics", "Tracing"]
