"""Every metric, command, flag, setting and file that the deployment files and their docs name exists."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families as families

from tests.dashboard.web import get, report_waits, url_of
from tests.end_to_end.deploy.programs import DEPLOY, ROOT
from tests.end_to_end.deploy.test_manifests import PODS, containers
from tiercache._base.settings import Settings, variable
from tiercache._cli.main import cli

PAGES = [ROOT / "docs/dashboard.md", ROOT / "docs/deploy.md"]
FILES = [
    path for folder in (DEPLOY, ROOT / "tiercache/_dashboard/static") for path in folder.rglob("*") if path.is_file()
]
TEXT = "\n".join(path.read_text() for path in sorted(FILES + PAGES)).replace("\\\n", " ")
# At a line's start, in code marks, or as the program of a unit or a loop: elsewhere it is the product's name.
COMMAND = re.compile(r"(?:^ *|[`\">]|bin/|until )tiercache ([a-z]+)([^`\n<]*)", re.MULTILINE)


def test_settings():
    named = set(re.findall(r"TIERCACHE_[A-Z_]+", TEXT))
    assert "TIERCACHE_LISTEN" in named
    assert named <= {variable(name) for name in Settings.model_fields} | {"TIERCACHE_CONFIG"}


def test_commands_and_flags():
    lines = COMMAND.findall(TEXT)
    assert {"serve", "warm", "status"} <= {name for name, _ in lines}
    for name, rest in lines:
        assert name in cli.commands
        flags = {flag for parameter in cli.commands[name].params for flag in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= flags, name


@pytest.mark.parametrize(
    "arguments", [one["args"] for pod in PODS.values() for one in containers(pod) if "args" in one]
)
def test_the_containers_arguments_parse(arguments):
    name, *rest = arguments
    assert not cli.commands[name].make_context(name, rest).args


def test_metrics_and_labels_exist_and_all_are_documented(node):
    url = url_of(node)
    report_waits(node, "labelled", 1.0, store=0.5)
    served = get(url, "/metrics").text
    metrics = set(re.findall(r"^# TYPE (\w+)", served, re.MULTILINE))
    named = re.compile(r"tiercache_(?!adapters)[a-z_]+")
    assert set(named.findall(TEXT)) == set(named.findall(PAGES[0].read_text())) == metrics
    groupings = re.findall(r"\b(?:by|on|ignoring) \(([a-z_, ]+)\)", TEXT)
    labels = {label for grouping in groupings for label in grouping.split(", ")}
    exposed = {label for family in families(served) for sample in family.samples for label in sample.labels}
    assert labels - {"job", "instance"} == exposed


def test_the_docs_links():
    links = [link for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert "dashboard.png" in links
    assert [link for link in links if not (ROOT / "docs" / link).exists()] == []
