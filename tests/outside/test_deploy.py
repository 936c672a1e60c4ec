import json
import os

import yaml
from conftest import ROOT, eventually, fetch


def test_the_kubernetes_example_runs_and_follows_its_config_map(project, monkeypatch):
    config_map, _, stateful_set = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    [(name, pipeline)] = config_map["data"].items()
    [container] = stateful_set["spec"]["template"]["spec"]["containers"]
    volume = project.folder / "pipelines"

    def publish(version, text):
        """As the kubelet does: the files are links through `..data`, which is swapped."""
        project.write(f"pipelines/{version}/{name}", text.replace("0.0.0.0:8080", "127.0.0.1:0"))
        (volume / "..data_tmp").symlink_to(version)
        os.replace(volume / "..data_tmp", volume / "..data")

    publish("..1", pipeline)
    (volume / name).symlink_to(f"..data/{name}")
    monkeypatch.setenv("ORDERS_TOKEN", "s3cret")
    project.start()
    for probe in ["livenessProbe", "readinessProbe"]:
        assert fetch(project.admin + container[probe]["httpGet"]["path"])
    publish("..2", pipeline.replace("  shop:", "  renamed:"))
    eventually(
        lambda: json.loads(fetch(f"{project.admin}/api/status"))["pipelines"][0]["sinks"][0]["name"] == "renamed"
    )
