import json
import os
import subprocess
import uuid

from conftest import ROOT, eventually
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADERS = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "vendor=1"}
SOURCE = 'sources: { in: { http: { listen: "127.0.0.1:0" } } }\n'


def test_one_trace_crosses_http_a_hold_a_restart_kafka_and_rabbitmq(project, service):
    name = f"traced-{uuid.uuid4().hex}"
    kafka = f"brokers: '{os.environ['KAFKA_BROKERS']}'"
    rabbit = f"url: '{os.environ['AMQP_URL']}', declare: {{ queue: {{ name: {name} }} }}"
    pipelines = {
        "a": f"""{SOURCE}stages: [script: "headers = #{{ own: 1 }}", delay: {{ for: 1h }}]
sinks: {{ out: {{ kafka: {{ {kafka}, topic: {name} }} }} }}""",
        "b": f"""sources: {{ in: {{ kafka: {{ {kafka}, topics: {name}, group: {name} }} }} }}
sinks: {{ out: {{ rabbitmq: {{ {rabbit} }} }} }}""",
        "c": f"""sources: {{ in: {{ rabbitmq: {{ {rabbit}, queue: {name} }} }} }}
sinks: {{ out: {{ http: {{ url: "{service.url}/end" }}, retry: {{ backoff: 10ms }} }} }}""",
    }
    create_topic(name)
    for pipeline, text in pipelines.items():
        project.write(f"pipelines/{pipeline}.yaml", text)
    service.statuses["/end"] = [500, 200]
    project.start("--otlp", service.url)
    project.post("a/in", {"id": 1}, HEADERS)
    eventually(lambda: project.command("held", "list", "--reason", "delay", "--admin", project.admin).stdout)
    project.stop()
    project.start("--otlp", service.url)
    project.command("held", "release", "--all", "--admin", project.admin)
    eventually(lambda: sum(path == "/end" for path, _, _ in service.received) == 2)
    project.stop()

    exports = [ExportTraceServiceRequest.FromString(body) for path, _, body in service.received if path == "/v1/traces"]
    scopes = [scope for export in exports for resource in export.resource_spans for scope in resource.scope_spans]
    spans = {span.span_id.hex(): span for scope in scopes for span in scope.spans}
    assert {span.trace_id.hex() for span in spans.values()} == {TRACE}

    def ancestry(span_id):
        span = spans.get(span_id)
        return [*ancestry(span.parent_span_id.hex()), span.name] if span else [span_id]

    chain = [CALLER, "receive a/in", "send a/out", "receive b/in", "send b/out", "receive c/in", "send c/out"]
    tries = [headers for path, headers, _ in service.received if path == "/end"]
    ids = [headers["traceparent"].split("-")[2] for headers in tries]
    assert [ancestry(span_id) for span_id in ids] == [chain, chain]
    assert [bool(spans[span_id].status.message) for span_id in ids] == [True, False]
    assert [CALLER, "receive a/in", "hold a/delay"] in map(ancestry, spans)
    assert tries[0]["tracestate"] == "vendor=1"


def create_topic(name):
    peer = [ROOT / "tests/services", "tool", "kafka", os.environ["KAFKA_BROKERS"]]
    request = json.dumps({"do": "create", "name": name, "partitions": 1})
    subprocess.run(peer, input=request + "\n", text=True, check=True, capture_output=True)


def test_without_a_collector_no_header_is_added(project, service):
    project.write("pipelines/p.yaml", SOURCE + f'sinks: {{ out: {{ http: {{ url: "{service.url}" }} }} }}')
    project.start()
    project.post("p/in", {}, HEADERS)
    assert "traceparent" not in eventually(lambda: service.received)[0][1]
