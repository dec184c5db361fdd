"""`tao-airflow networks`: what is known about TAO's networks. It needs no cluster."""

import json
from typing import Any

import click

from tao_airflow.cli.output import answer, json_option, show, show_table, wants_json
from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.nested import finite_or_text, pointer_of
from tao_airflow.job.documents.validation import meant_key
from tao_airflow.training.metric_names import direction_of
from tao_airflow.training.pipeline.order import stages_of
from tao_airflow.training.tao.networks.catalog import TRAINING_ACTIONS, Network, find_network, network_names
from tao_airflow.training.tao.networks.versions import VERSIONS, Release, release_of


@click.command(epilog="Example: tao-airflow networks dino | grep optim")
@click.argument("name", required=False)
@click.option("--tao-version", help="Default: the newest that is known.")
@json_option
def networks(name: str | None, tao_version: str | None) -> None:
    """List TAO's networks with their actions and metrics, or one network's spec keys."""
    release = release_of("", tao_version or VERSIONS[0], "train")
    if not release.certain:
        raise InvalidInput(f"TAO {tao_version} is not known. Use one of: {', '.join(VERSIONS)}.")
    known = {each: found for each in network_names() if (found := find_network(each)) and found.actions(release)}
    if name is None:
        _show_all([_summary(network, release) for network in known.values()])
    elif name in known:
        _show_one(_summary(known[name], release) | _details(known[name], release))
    else:
        advice = f"Did you mean {meant}?" if (meant := meant_key(name, known)) else f"Use one of: {', '.join(known)}."
        raise InvalidInput(f"TAO {release.version} has no network {name[:100]!r}. {advice}")


def _summary(network: Network, release: Release) -> dict[str, Any]:
    actions, stages = network.actions(release), stages_of(network, release)
    return {
        "name": network.name,
        "tao_version": release.version,
        "actions": stages + sorted(actions.keys() - {*stages}),
        "metric": network.ranked_by[0],
        "direction": direction_of(network.ranked_by[0]),
        "multi_node": next(actions[each].multi_node for each in TRAINING_ACTIONS if each in actions),
        "checkpoint": network.checkpoint,
    }


def _details(network: Network, release: Release) -> dict[str, Any]:
    actions = network.actions(release)
    schema = next(actions[each].schema for each in TRAINING_ACTIONS if each in actions)
    assert schema
    return {
        "inputs": {
            action: [key for key in keys if schema.has(key)]
            for action, keys in network.inputs.items()
            if action in actions
        },
        "keys": [
            {"key": pointer_of(at), "type": str(field.type), "default": finite_or_text(field.default)}
            for at, field in schema.leaves()
        ],
    }


def _show_all(summaries: list[dict[str, Any]]) -> None:
    rows = [
        [each["name"], each["metric"], each["direction"], _nodes(each), ", ".join(each["actions"])]
        for each in summaries
    ]
    answer(summaries, rows, ["NETWORK", "METRIC", "DIRECTION", "NODES", "ACTIONS"])


def _show_one(facts: dict[str, Any]) -> None:
    if wants_json():
        answer(facts)
        return
    rows = [
        ["network", f"{facts['name']} in TAO {facts['tao_version']}"],
        ["actions", ", ".join(facts["actions"])],
        ["metric", f"{facts['metric']} ({facts['direction']})"],
        ["nodes", _nodes(facts)],
        ["checkpoint", facts["checkpoint"]],
        *([f"{action} reads", ", ".join(keys)] for action, keys in facts["inputs"].items() if keys),
    ]
    show_table([], rows)
    show("")
    keys = [[each["key"], f"{each['type']} = {json.dumps(each['default'])}"] for each in facts["keys"]]
    show_table(["KEY", "TYPE AND DEFAULT"], keys)


def _nodes(facts: dict[str, Any]) -> str:
    return "several" if facts["multi_node"] else "one"
