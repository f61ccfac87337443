"""The deployment files, under their own validators and against each other."""

import json
import re
import shlex
import sys
import tomllib

import pytest
import yaml

from tests.end_to_end.deploy.programs import DEPLOY, ROOT, passes, run
from tiercache._base.settings import Settings, variable
from tiercache._base.units import MIB, parse_size
from tiercache._dashboard.address import Address

MANIFESTS = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
PODS = {
    path.stem: document["spec"]["template"]["spec"]
    for path in MANIFESTS
    for document in yaml.safe_load_all(path.read_text())
    if "template" in document.get("spec", {})
}


def containers(pod):
    return pod.get("initContainers", []) + pod["containers"]


def settings_of(container):
    names = {variable(name): name for name in Settings.model_fields}
    return Settings(**{names[one["name"]]: one["value"] for one in container["env"] if "value" in one})


def test_kubernetes_schemas():
    output = passes("kubernetes-validate", "--strict", *MANIFESTS)
    assert output.count("passed") == 5, output


@pytest.mark.parametrize("name", PODS)
def test_no_pod_is_privileged_and_all_share_the_images_user(name):
    pod = PODS[name]
    assert pod["securityContext"]["runAsNonRoot"]
    assert f"\nUSER {pod['securityContext']['runAsUser']}:" in (DEPLOY / "Dockerfile").read_text()
    assert not {"hostNetwork", "hostPID", "hostIPC"} & set(pod)
    for container in containers(pod):
        security = container["securityContext"]
        assert not {"privileged", "runAsUser"} & set(security)
        assert security["allowPrivilegeEscalation"] is False
        assert security["capabilities"] == {"drop": ["ALL"]}


@pytest.mark.parametrize(("serving", "reading"), [("sidecar", "sidecar"), ("daemonset", "daemonset-job")])
def test_probes_and_clients_reach_a_daemon_that_fits_its_limit(serving, reading):
    daemon = containers(PODS[serving])[0]
    settings = settings_of(daemon)
    (port,) = daemon["ports"]
    assert Address.parse(settings.listen) == Address("0.0.0.0", port["containerPort"])
    for probe in (value["httpGet"] for key, value in daemon.items() if key.endswith("Probe")):
        assert probe["port"] == port["name"]
        assert probe["path"] in ("/healthz", "/readyz")
    assert parse_size(daemon["resources"]["limits"]["memory"] + "B") >= settings.ram_limit + 512 * MIB
    for client in containers(PODS[reading]):
        assert settings_of(client).dir == settings.dir
        assert client is daemon or not settings_of(client).autostart
        assert client["volumeMounts"][0] == daemon["volumeMounts"][0]
        assert settings.dir.is_relative_to(client["volumeMounts"][0]["mountPath"])


def test_the_daemonsets_peers_are_its_headless_service():
    _, service, daemonset = yaml.safe_load_all((DEPLOY / "kubernetes/daemonset.yaml").read_text())
    settings, (port,) = settings_of(containers(PODS["daemonset"])[0]), service["spec"]["ports"]
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == daemonset["spec"]["template"]["metadata"]["labels"]
    assert (settings.peers, settings.peer_listen) == (
        f"{service['metadata']['name']}:{port['port']}",
        f":{port['port']}",
    )


def test_the_sidecar_is_up_before_warming_starts():
    daemon, warm = PODS["sidecar"]["initContainers"]
    assert (daemon["restartPolicy"], daemon["startupProbe"]["httpGet"]["path"]) == ("Always", "/readyz")
    assert warm["args"][0] == "warm"


def test_the_images_sources_exist_and_are_not_ignored():
    lines = re.findall(r"^COPY (?!--from)(.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    sources = {source for line in lines for source in shlex.split(line)[:-1]}
    assert sources == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / source).exists() for source in sources)


def test_the_systemd_unit(tmp_path):
    """The unit's program must exist, and a misspelt copy shows that the check can fail."""
    text = (DEPLOY / "systemd/tiercache.service").read_text().replace("/opt/tiercache/bin/tiercache", sys.executable)
    unit = tmp_path / "tiercache.service"
    unit.write_text(text)
    passes("systemd-analyze", "verify", "--recursive-errors=no", unit)
    unit.write_text(text.replace("MemoryMax", "MemoryMost"))
    assert run("systemd-analyze", "verify", "--recursive-errors=no", unit).returncode


def test_the_slurm_scripts_parse():
    for script in (DEPLOY / "slurm").iterdir():
        passes("bash", "-n", script)
    passes("bash", "-n", stdin=(DEPLOY / "slurm/train.sbatch").read_text().split("bash -c '")[1].rstrip("'\n"))


def test_the_slurm_job_makes_peers_of_its_nodes():
    stand_ins = r"""scontrol() { printf 'gpu01\ngpu02\n'; }; srun() { env | grep ^TIERCACHE_PEER; }"""
    job = "USER=me SLURM_JOB_NAME=train SLURM_JOB_ID=7 SLURM_JOB_NODELIST='gpu[01-02]'"
    printed = passes("bash", stdin="\n".join([stand_ins, job, (DEPLOY / "slurm/train.sbatch").read_text()]))
    found = dict(line.split("=") for line in printed.split())
    assert re.fullmatch("[0-9a-f]{64}", found.pop("TIERCACHE_PEER_SECRET"))
    assert found == {"TIERCACHE_PEERS": "gpu01:9478,gpu02:9478", "TIERCACHE_PEER_LISTEN": ":9478"}


def test_every_alert_is_valid_and_fires_when_it_should():
    rules, cases = DEPLOY / "prometheus/alerts.yaml", DEPLOY / "prometheus/alerts.test.yaml"
    passes("promtool", "check", "rules", rules)
    passes("promtool", "test", "rules", cases)
    tested = set(re.findall(r"alertname: (\w+)\n +exp_alerts", cases.read_text()))
    assert tested == set(re.findall(r"- alert: (\w+)", rules.read_text()))


def test_grafanas_queries_are_valid(tmp_path):
    panels = json.loads((DEPLOY / "grafana/tiercache.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", target["expr"]) for panel in panels for target in panel["targets"]]
    rules = [{"record": f"panel:query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "grafana", "rules": rules}]}))
    assert f"{len(queries)} rules found" in passes("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_the_image_has_the_packages_of_every_login_and_format():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    installed = re.search(r"pip install .*'\.\[(.*)\]'", (DEPLOY / "Dockerfile").read_text())[1].split(",")
    sources = "".join(path.read_text() for path in (ROOT / "tiercache").rglob("*.py") if "_decoders" not in path.parts)
    needed = {"gcs", "azure", *re.findall(r'require\("[\w.]+", "(\w+)"\)', sources)}
    assert "parquet" in needed
    assert needed <= set(installed) <= set(extras)
