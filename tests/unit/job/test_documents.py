import json
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.formats import MAX_BYTES, dump_document, parse_document, parse_literal

EXPECTED = {"name": "café # 1", "train": {"lr": 2e-4, "steps": [1, 2], "script": "a\nb\n"}}
TEXTS = {
    "a.yaml": '---\n# note\nname: "café # 1"\ntrain:\n  lr: 2e-4 # small\n'
    "  steps: [1, 2]\n  script: |\n    a\n    b\n---\n",
    "a.JSON": '// note\n{"name": "café # 1", /* "name": */\n'
    '"train": {"lr": 2e-4, "steps": [1, 2,], "script": "a\\nb\\n"},}',
    "a.toml": '# note\nname = "café # 1"\n[train]\nlr = 2e-4\nsteps = [1, 2]\nscript = """\na\nb\n"""\n',
}
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def by_omegaconf(text):
    return OmegaConf.to_container(OmegaConf.create(text), resolve=False)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", TEXTS)
def test_every_format_reads_the_same_however_it_is_saved(name, encoding, newline):
    assert parse_document(TEXTS[name].replace("\n", newline).encode(encoding), name) == EXPECTED


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_without_a_suffix_is_recognised(name):
    assert parse_document(TEXTS[name].encode(), "job") == EXPECTED


def test_addresses_and_patterns_are_no_comments():
    value = {"a": "s3://bucket/*.pth", "b": "/*/a", "c": "//host", "d": "file:///a", "e": 'print("a", 4 // 2)'}
    assert parse_document(json.dumps(value).encode(), "job") == value


@pytest.mark.parametrize("name", TEXTS)
def test_the_suffix_that_notepad_adds_is_passed_over(name):
    assert parse_document(TEXTS[name].encode(), f"{name}.txt") == EXPECTED


def test_a_windows_code_page_is_tolerated_only_in_comments():
    assert parse_document("# café\na: 1".encode("cp1252"), "a.yaml") == {"a": 1}
    with pytest.raises(InvalidInput, match=r"line 2: .*Save it as UTF-8"):
        parse_document("a: 1\nb: café".encode("cp1252"), "a.yaml")


def test_anchors_and_merge_keys_give_independent_copies():
    text = "a: &a {x: 1, y: [1]}\nb: &b {x: 2, z: 2}\nc: {<<: [*a, *b], z: 3}\nd: *a\n"
    document = parse_document(text.encode(), "a.yaml")
    assert document == by_omegaconf(text)
    assert document["d"]["y"] is not document["a"]["y"]


@seeded
@given(
    st.text("0123456789._eE+-:xb", min_size=1, max_size=6)
    | st.sampled_from(["2e-4", "1.0e4", "2024-01-02", "on", "No", "~", ".inf", "???", "'1'", "!!str 1", "${a}/b", ""])
)
def test_scalars_are_read_as_omegaconf_reads_them(scalar):
    text = f"value: {scalar}\n"
    try:
        expected = by_omegaconf(text)
    except Exception:
        with pytest.raises(InvalidInput):
            parse_document(text.encode(), "a.yaml")
    else:
        assert repr(parse_document(text.encode(), "a.yaml")) == repr(expected)


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.yaml", "a: 1\nb:\n  c: 1\n  'c': 2", "line 4, column 3: the key c is given twice, first on line 3"),
        ("a.json", '{"b": {"c": 1},\n"c": 1,\n"\\u0063": 2}', "the key c is given twice"),
        ("a.json", '{"b": [{"c": 1, "c": 1}]}', "the key b[0].c is given twice"),
        ("a.json", '{"a": "(\\d+)"}', "line 1, column 9: Invalid \\escape"),
        ("a.json", '# note\n{"a": 1}', "A comment starts with //"),
        ("a.json", '// note\n{"a": hunter2}', "may be further down"),
        *((name, f"```text\n{text}\n```", "is a Markdown fence") for name, text in TEXTS.items()),
        ("a.yaml", "a: 1\n\x1a", "line 2: it holds a control character"),
        ("a.json", '{"a":' * 51 + "1" + "}" * 51, "nested more than 50"),
        ("a.toml", "c = 1\nc = [\n2]\n", "line 2: the key c is given twice"),
        ("a.toml", "[c]\n[c]\n", "line 2: the key c is given twice"),
        ("a.yaml", "a: 1\nb: hunter2: x", "line 2, column 11"),
        ("a.json", '{"a":\n hunter2}', "line 2, column 2"),
        ("a.toml", "a = 1\nb = hunter2\n", "line 2, column 5"),
        ("a.yaml", "a: *hunter2", "no finished anchor"),
        ("a.yaml", "a: &a [*a]", "no finished anchor"),
        ("a.yaml", "a: !hunter2 x", "tag is not supported"),
        ("a.yaml", "a:\n\tb: 1", "spaces, not tabs"),
        ("a.yaml", "a:\n\xa0\xa0b: 1", "no-break space"),
        ("a.yaml", "a:\n  b:\xa01", "no-break space"),
        ("a.yaml", "a:\xa01\nb: 2", "no-break space"),
        ("a.toml", "a =\xa01", "no-break space"),
        ("a.json", '{"a":\xa01}', "no-break space"),
        ("a.yaml", "a: \u201chunter2\u201d", "curly quotes"),
        ("a.yaml", "a: {{ ds }}", "Quote text that starts with `{`"),
        ("a.yaml", "a: 1\nb: \x01", "line 2: it holds a control character"),
        ("a.yaml", "a: 1\n---\nb: 2", "second document"),
        ("a.yaml", "# nothing", "is empty"),
        ("a.json", "[1]", "no mapping"),
        ("a.yaml", BOMB, "more than 100,000 values"),
        ("a.yaml", "a: " + "[" * 500_000, "nested more than 50"),
        ("a.json", '{"a":' * 100_000, "nested more than 50"),
        ("a.toml", "a = " + "[" * 100_000, "nested more than 50"),
        ("a.toml", "a" + ".a" * 100_000 + " = 1", "nested more than 50"),
        ("a.yaml", "a: " + "9" * 9000, "too long"),
        ("a.json", '{"a": ' + "9" * 9000 + "}", "too long"),
        ("a.yaml", "#" * (MAX_BYTES + 1), "larger than 2 MiB"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_fault_is_located_and_its_line_is_not_quoted(name, text, said):
    with pytest.raises(InvalidInput) as caught:
        parse_document(text.encode(), name)
    assert said in str(caught.value)
    assert name in str(caught.value)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None


def test_text_that_jinja_made_of_a_dict_is_a_dict_again():
    value = {"a": [True, None, 2e-05, "it's # // x"], "b": {"c": '"'}}
    assert parse_literal(repr(value), "job") == parse_literal(json.dumps(value), "job") == value
    with pytest.raises(InvalidInput, match="neither JSON nor a Python literal"):
        parse_literal("{'a': print(1)}", "job")


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="$\\")) | st.sampled_from(
    ["2e-4", "1.0e4", "010", "no", "null", "", "1:30", "${results_dir}/train", "???", "<<", "=", " x "]
)
VALUES = st.recursive(
    TEXT | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(VALUES)
def test_a_written_spec_is_read_back_with_the_same_types(value):
    spec = {"value": value}
    for kind, read in (("yaml", by_omegaconf), ("json", json.loads), ("toml", tomllib.loads)):
        assert json.dumps(read(dump_document(spec, kind)), sort_keys=True) == json.dumps(spec, sort_keys=True)


@pytest.mark.parametrize(("spec", "kind"), [({"a": {"b": None}}, "toml"), ({"a": {"b": {1: 2}}}, "json")])
def test_what_a_format_cannot_hold_is_named(spec, kind):
    with pytest.raises(InvalidInput, match=rf"spec\.a\.b .* {kind.upper()} cannot hold"):
        dump_document(spec, kind)
