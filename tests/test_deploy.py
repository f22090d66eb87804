"""The files in deploy/, held to the real commands and a real daemon's metrics."""

import configparser
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib

import promql_parser as promql
import pytest
import yaml
from click.testing import CliRunner

from kvstore import cli
from kvstore.server.cli import main as server
from kvstore.sizes import size

from .support import ROOT, chain
from .test_metrics import attach, fill, get, scrape, serve

DEPLOY, OPERATIONS = ROOT / "deploy", (ROOT / "docs/operations.md").read_text()
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
DAEMONS = yaml.safe_load((DEPLOY / "daemonset.yaml").read_text())["spec"]["template"]["spec"]
ENGINE = yaml.safe_load((DEPLOY / "engine.yaml").read_text())["spec"]
UNIT = configparser.ConfigParser(interpolation=None)
UNIT.read(DEPLOY / "kvstore.service")


def parsed(line):
    name, *args = shlex.split(line)
    command = server if name.endswith("kvstore-server") else cli.main
    while hasattr(command, "commands"):
        command = command.commands[args.pop(0)]
    return command.make_context(name, args).params


def test_every_command_and_variable_exists():
    texts = [path.read_text() for path in DEPLOY.iterdir()]
    scripts = [UNIT["Service"]["ExecStartPost"], ENGINE["initContainers"][0]["command"][-1]]
    lines = [re.search(r"kvstore status[^;>]*", script)[0] for script in scripts]
    lines += [shlex.join(json.loads(a)) for a in re.findall(r'\["kvstore.*\]', DOCKERFILE)]
    lines += re.findall(r"^kvstore(?:-server)? [^#|\n]*", OPERATIONS, re.MULTILINE)
    assert all(parsed(line) for line in [*lines, UNIT["Service"]["ExecStart"]])
    used = set(re.findall(r"KVSTORE_\w+", " ".join([*texts, OPERATIONS])))
    assert used <= {option.envvar for option in server.params}


def test_the_units_wait_ends_when_the_daemon_serves_or_dies(node, tmp_path):
    (tmp_path / "kvstore").write_text(f'#!/bin/sh\nexec {sys.executable} -m kvstore "$@"')
    (tmp_path / "kvstore").chmod(0o700)
    line = UNIT["Service"]["ExecStartPost"].replace("/opt/kvstore/bin", str(tmp_path))
    env = os.environ | {"KVSTORE_POOL": str(node.path), "MAINPID": str(node.start().daemon.pid)}
    for status in 0, 1:
        assert subprocess.call(shlex.split(line.replace("$$", "$")), env=env, cwd=ROOT) == status
        node.kill()


def test_the_image_is_built_from_all_that_a_wheel_needs():
    kept = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / name).exists() for name in kept)
    links = (path.resolve() for path in (ROOT / "kvstore").iterdir() if path.is_symlink())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {project["readme"], *(path.name for path in links)} <= kept
    for pod in DAEMONS, ENGINE:
        for container in pod["initContainers"] + pod["containers"]:
            assert container["image"].endswith(f":{project['version']}")
            assert f"-t {container['image']} " in DOCKERFILE


def test_the_engines_pod_shares_the_daemons_pool(monkeypatch):
    (daemon,), (engine,) = DAEMONS["containers"], ENGINE["containers"]
    for variable in daemon["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    given = parsed("kvstore-server")
    assert given["metrics_port"] == daemon["ports"][0]["containerPort"]
    assert given["size"] * 1.005 < size(daemon["resources"]["limits"]["memory"] + "B")
    assert DAEMONS["volumes"][0] == ENGINE["volumes"][0]
    for each in daemon, engine, *DAEMONS["initContainers"], *ENGINE["initContainers"]:
        assert {"name": "pool", "mountPath": given["pool"]} in each["volumeMounts"]
    group = daemon["securityContext"]["runAsGroup"]
    assert group in ENGINE["securityContext"]["supplementalGroups"]
    assert shlex.split(CliRunner().invoke(cli.main, ["args", "vllm"]).stdout) == engine["args"]


@pytest.fixture
def metrics(node):
    """For each series of a daemon that has hit, missed and evicted: its type, and its labels."""
    address = serve(node, "--quota", "m*=512KiB")
    with attach(node, "m") as cache:
        for name in "ab":
            fill(cache, name, 8)
            cache.lookup(chain(name, 9))
    for probe in "startup", "readiness", "liveness":
        assert get(address + DAEMONS["containers"][0][f"{probe}Probe"]["httpGet"]["path"])[0] == 200
    return {s.name: (f.type, {"instance", *s.labels}) for f in scrape(address) for s in f.samples}


def labels(query, metrics, in_rate=False):
    """The labels of a query's result. It may use only series and labels that exist."""
    match query:
        case promql.VectorSelector():
            kind, has = metrics[query.name]
            assert {matcher.name for matcher in query.matchers.matchers} <= has
            assert in_rate == (kind != "gauge"), query.name
            return has
        case promql.Call() if query.func.name == "rate":
            return labels(query.args[0].vector_selector, metrics, in_rate=True)
        case promql.Call() if query.func.name == "histogram_quantile":
            has = labels(query.args[1], metrics)
            assert "le" in has
            return has - {"le"}
        case promql.Call():
            return labels(query.args[0], metrics)
        case promql.AggregateExpr():
            kept = set(query.modifier.labels if query.modifier else ())
            assert kept <= labels(query.expr, metrics)
            return kept
        case promql.BinaryExpr():
            has = labels(query.lhs, metrics)
            assert has == labels(query.rhs, metrics)
            return has
    return labels(query.expr, metrics)


def test_the_dashboard_and_the_docs_use_the_real_metrics(metrics):
    text = (DEPLOY / "grafana.json").read_text().replace("$__rate_interval", "1m")
    dashboard = json.loads(text)
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        shown = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert labels(promql.parse(target["expr"]), metrics) == shown, target
    variables = dashboard["templating"]["list"]
    assert set(re.findall(r"\${?([a-z]+)", text)) == {each["name"] for each in variables}
    for each in variables[1:]:
        series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", each["query"]).groups()
        assert label in metrics[series][1]
    for name in metrics:
        if short := re.fullmatch(r"kvstore_(\w+?)(_total|_bucket|_count|_sum|_created)?", name):
            assert re.search(f"`{short[1]}(_total)?`", OPERATIONS), f"{name} is not in the docs"
