import re

from conftest import ROOT, eventually, fetch
from prometheus_client.parser import text_string_to_metric_families

PIPELINE = """
sources: { in: { http: { listen: "127.0.0.1:0" } } }
stages:
  - script: if body.drop != () { discard(body.drop) } else if body.bad != () { throw "bad" }
  - delay: { for: "{{ body.wait }}" }
sinks:
  good: { http: { url: "URL/good" } }
  down: { when: body.down != (), http: { url: "URL/down" }, breaker: { failures: 1, key: body.down } }
"""
AWKWARD = 'a "quoted"\\\nreason'


def test_prometheus_reads_what_happened(project, service):
    service.statuses["/down"] = [503]
    project.write("pipelines/p.yaml", PIPELINE.replace("URL", service.url))
    project.start()
    bodies = [{"wait": "10ms"}, {"wait": "10ms", "down": 1}, {"wait": "1h"}, {"bad": 1}, {"drop": AWKWARD}]
    for body in bodies + [{"drop": f"order {number}"} for number in range(100)]:
        project.post("p/in", body)
    project.write("pipelines/p.yaml", "broken")

    def scrape():
        return list(text_string_to_metric_families(fetch(f"{project.admin}/metrics")))

    def values(name, **labels):
        samples = (sample for family in scrape() for sample in family.samples if sample.name == f"humpyard_{name}")
        return [sample.value for sample in samples if labels.items() <= sample.labels.items()]

    expected = [
        ("messages_total", {"step": "in", "outcome": "read"}, 105),
        ("messages_total", {"step": "script", "outcome": "discarded"}, 101),
        ("messages_total", {"step": "script", "outcome": "dead"}, 1),
        ("messages_total", {"step": "good", "outcome": "delivered"}, 2),
        ("discards_total", {"reason": AWKWARD}, 1),
        ("held_messages", {"step": "delay"}, 1),
        ("dead_letters", {"pipeline": "p"}, 1),
        ("open_breakers", {"step": "down"}, 1),
        ("open_breakers", {"step": "good"}, 0),
        ("latency_seconds_bucket", {"step": "good", "le": "0.005"}, 0),
        ("latency_seconds_bucket", {"step": "good", "le": "+Inf"}, 2),
        ("timer_lateness_seconds_count", {"step": "delay"}, 2),
        ("send_duration_seconds_count", {"step": "good"}, 2),
        ("reloads_total", {"result": "failed"}, 1),
        ("last_reload_successful", {}, 0),
    ]
    for name, labels, value in expected:
        print(name, labels, values(name, **labels))
        eventually(lambda name=name, labels=labels, value=value: values(name, **labels) == [value])
    assert len(values("discards_total")) == 65, "reasons are bounded"
    assert all(family.type != "unknown" and family.documentation for family in scrape())

    # A Kafka source's lag has a test of its own.
    exported = {family.name for family in scrape()} | {"humpyard_kafka_lag_messages"}
    documented = re.findall(r"humpyard_\w+", (ROOT / "docs/watching.md").read_text())
    assert {re.sub("_(total|bucket)$", "", name) for name in documented} == exported
