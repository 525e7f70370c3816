"""The Kubernetes manifests, as Kustomize builds them, against the real program and its image."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from bench.serving import HOST, free_port, request, stop, wait_until_healthy

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
KUSTOMIZE = shutil.which("kustomize") or shutil.which(ROOT / ".tools/bin/kustomize")

pytestmark = pytest.mark.skipif(not KUSTOMIZE, reason="needs kustomize: scripts/setup.sh test")


@functools.cache
def build(folder):
    """Its objects, by kind."""
    text = subprocess.check_output([KUSTOMIZE, "build", ROOT / "deploy/kubernetes" / folder])
    return {item["kind"]: item for item in yaml.safe_load_all(text)}


def pod(folder="base"):
    return build(folder)["StatefulSet"]["spec"]["template"]["spec"]


def container(folder="base"):
    (only,) = pod(folder)["containers"]
    return only


def settings():
    assert container()["envFrom"][0]["configMapRef"] == {
        "name": build("base")["ConfigMap"]["metadata"]["name"]
    }
    return build("base")["ConfigMap"]["data"]


@pytest.mark.parametrize(
    "folder, stage, limits",
    [
        ("base", "cpu", None),
        ("nvidia", "cuda", {"nvidia.com/gpu": 1}),
        ("amd", "rocm", {"amd.com/gpu": 1}),
    ],
)
def test_each_overlay_runs_its_image_on_its_gpu(folder, stage, limits):
    assert container(folder)["image"].endswith(f":{stage}")
    assert f"FROM runtime AS {stage}\n" in DOCKERFILE
    assert container(folder)["resources"].get("limits") == limits


def test_the_pod_has_the_images_user_volume_and_port():
    security, mount = pod()["securityContext"], container()["volumeMounts"][0]
    assert f"\nUSER {security['runAsUser']}:{security['fsGroup']}\n" in DOCKERFILE
    (claim,) = build("base")["StatefulSet"]["spec"]["volumeClaimTemplates"]
    assert mount["name"] == claim["metadata"]["name"]
    assert f" HF_HOME={mount['mountPath']}/" in DOCKERFILE
    assert f" TESSERA_PORT={container()['ports'][0]['containerPort']}\n" in DOCKERFILE
    assert pod()["enableServiceLinks"] is False  # Or the Service replaces TESSERA_PORT.


def test_the_service_and_the_gateway_lead_to_the_pods():
    labels = build("base")["StatefulSet"]["spec"]["template"]["metadata"]["labels"]
    (port,) = container()["ports"]
    service, pool = build("base")["Service"]["spec"], build("gateway")["InferencePool"]
    assert (service["selector"], service["ports"][0]["targetPort"]) == (labels, port["name"])
    assert build("base")["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert pool["spec"]["selector"]["matchLabels"] == labels
    assert pool["spec"]["targetPorts"] == [{"number": port["containerPort"]}]
    (rule,) = build("gateway")["HTTPRoute"]["spec"]["rules"]
    assert [(to["kind"], to["name"]) for to in rule["backendRefs"]] == [
        (pool["kind"], pool["metadata"]["name"])
    ]


def test_no_pod_starts_without_a_key():
    _, secret = container()["envFrom"]
    assert secret == {"secretRef": {"name": "tessera"}}
    wanted = {"secretKeyRef": {"name": "tessera", "key": "TESSERA_API_KEY"}}
    assert container()["env"] == [{"name": "TESSERA_API_KEY", "valueFrom": wanted}]


def test_every_setting_is_a_flag(tessera):
    flags = re.findall(r"--([a-z-]+)", subprocess.getoutput(f"'{tessera}' serve --help"))
    composed = re.findall(r"^(\w+)=", (ROOT / "deploy/tessera.env").read_text(), re.M)
    assert {*settings(), *composed} <= {
        "TESSERA_" + flag.upper().replace("-", "_") for flag in flags
    }


def test_a_replica_passes_its_probes_and_drains_in_time(tessera, synth_model, tmp_path):
    port, log = free_port(), tmp_path / "server.log"
    variables = os.environ | settings() | {"TESSERA_API_KEY": "k"}
    del variables["TESSERA_HF_REPO"]
    command = [tessera, "serve", "-m", synth_model("tiny-llama"), "--device", "cpu", "-t", "1"]
    with log.open("wb") as output:
        server = subprocess.Popen(
            [*command, "-c", "640", "--host", HOST, "--port", str(port)],
            env=variables,
            stderr=output,
            start_new_session=True,
        )
    try:
        wait_until_healthy(server, port, 300)
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            asked = container()[probe]["httpGet"]
            assert asked["port"] == container()["ports"][0]["name"]
            assert request(port, asked["path"], None, 300) == (200, b'{"status":"ok"}')
        # The endpoint picker's scrape, which bears no key.
        assert set(re.findall(rb"^vllm:.*", request(port, "/metrics", None, 300)[1], re.M)) == {
            b"vllm:num_requests_waiting 0",
            b"vllm:num_requests_running 0",
            b"vllm:kv_cache_usage_perc 0",
            b'vllm:cache_config_info{block_size="64",num_gpu_blocks="10"} 1',
        }
        assert [request(port, p, None, 300)[0] for p in ("/v1/models", "/status")] == [401] * 2
        server.terminate()
        assert server.wait(300) == 0
    finally:
        stop(server)
    (drain,) = re.findall(r"for up to (\d+) s", log.read_text())
    _, pause = container()["lifecycle"]["preStop"]["exec"]["command"]
    assert int(pause) + int(drain) + 5 <= pod()["terminationGracePeriodSeconds"]
