"""Seeded specs and command-line arguments near a network's valid ones, of which about half are mistakes."""

from tao_airflow.job.documents.pointers import with_value

VALUES = [
    *(0, 3, -1, 2.5, 4.0, 1e-4, True, False, None),
    *("three", "3", "2e-4", " 7 ", "yes", "off", "", "???", "${results_dir}", "a${results_dir}/b", "${oops"),
    *([], [1, 2], [0.5], ["a"], [None], [True], [[1, 2]], [["a"]], [{"a": "b"}], [{"a": 1}], [{"a": [1]}], ["???"]),
    *({}, {"a": "b"}, {"a": 1}, {"a": 1.5}, {"a": None}, {"a": ["b"]}, {"a": [1]}, {"a": {"b": 1}}, {1: "a"}),
]
TEXTS = [
    *("0", "3", "-1", "007", "1_000", "2.5", "1e-4", "inf", "true", "False", "null", "three", "", "???", "'3'"),
    *("/data/a-b.pth", "s3://b/k", "a,b", "a=b", "[]", "[1,2]", "[0.5]", "[a,b]", "[[1],[2]]", "[1,", "[null]"),
    *("{}", "{a:b}", "{a:1}", "{a:[1]}", "[{a:b}]", "{a}"),
]


def places(kind, value, at=()):
    """Every location that the defaults have or allow, with its type."""
    if at:
        yield at, kind
    if kind.name == "section":
        for key, field in kind.fields.items():
            yield from places(field.type, field.default, (*at, key))
    elif kind.name == "dict":
        for key, item in (value if isinstance(value, dict) and value else {"a": None}).items():
            yield from places(kind.arguments[1], item, (*at, key))
    elif kind.name == "list":
        yield from places(kind.arguments[0], value[0] if isinstance(value, list) and value else None, (*at, 0))


def pick_place(random, schema):
    """Each type is as likely as any other, so that the rare ones are tried."""
    by_type = {}
    for at, kind in places(schema, schema.defaults):
        shape = kind.name if kind.name == "section" else str(kind)[:30]
        by_type.setdefault((shape, kind.optional, type(at[-1])), []).append(at)
    at = random.choice(random.choice(list(by_type.values())))
    if random.random() < 0.1 and isinstance(at[-1], str):
        return (*at[:-1], at[-1] + "x")
    return (*at, "extra") if random.random() < 0.05 else at


def mutation(random, schema):
    """A spec and the arguments that follow it."""
    at = pick_place(random, schema)
    spec = with_value({}, at, random.choice(VALUES))
    if random.random() < 0.6:
        return spec, []
    if random.random() < 0.6:
        spec = {}
    key = ".".join(map(str, at))
    prefix = random.choice(["", "", "", "", "+", "++", "~"])
    return spec, [f"~{key}" if prefix == "~" else f"{prefix}{key}={random.choice(TEXTS)}"]
