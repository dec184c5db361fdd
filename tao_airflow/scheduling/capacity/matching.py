"""Kubernetes' matching rules for labels, node selector terms and taints."""

import re
from collections.abc import Mapping, Sequence

from tao_airflow.job.documents.nested import Json

_INTEGER = re.compile(r"[+-]?\d{1,19}", re.ASCII)


def expression_holds(expression: Json, labels: Mapping[str, str]) -> bool:
    value = labels.get(expression.get("key", ""))
    values = [str(each) for each in expression.get("values") or ()]
    match expression.get("operator"):
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator if value and len(values) == 1:
            if not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(values[0])):
                return False
            return int(value) > int(values[0]) if operator == "Gt" else int(value) < int(values[0])
    return False


def expressions_of(label_selector: Json) -> list[Json]:
    """A label selector as one list of expressions, all of which must hold."""
    pairs = (label_selector.get("matchLabels") or {}).items()
    exact = [{"key": key, "operator": "In", "values": [value]} for key, value in pairs]
    return [*exact, *(label_selector.get("matchExpressions") or ())]


def any_term_holds(terms: Sequence[Json], labels: Mapping[str, str], node_name: str | None) -> bool:
    """Whether a node meets one of the terms. Without its name `matchFields` is skipped, as it is for volumes."""
    for term in terms:
        expressions, fields = term.get("matchExpressions") or (), term.get("matchFields") or ()
        if (
            (expressions or fields)  # An empty term matches no node.
            and all(expression_holds(each, labels) for each in expressions)
            and (node_name is None or all(expression_holds(each, {"metadata.name": node_name}) for each in fields))
        ):
            return True
    return False


def tolerates(tolerations: Sequence[Json], taint: Json) -> bool:
    return any(
        each.get("effect") in (None, "", taint.get("effect"))
        and each.get("key") in (None, "", taint.get("key"))
        and (each.get("operator") == "Exists" or (each.get("value") or "") == (taint.get("value") or ""))
        for each in tolerations
    )
