"""Where a credential is in a piece of text. Every pattern takes time in proportion to the text."""

import base64
import re
from collections.abc import Iterator

Span = tuple[int, int]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_HINT = re.compile(r"(?i)secret|pass|token|credential|key")
_SENSITIVE = re.compile(
    r"\b(?:(?P<token>(?:auth|access|api)?token)|secret|credentials?|\w*password|passwd|passphrase"
    r"|(?:api|access|ngc|encryption|private|secret|azure storage(?: account)?|azureblob) ?key(?: id)?)\b"
)
# A name that ends in one of these says something about a credential, and holds none.
_ABOUT = re.compile(
    r"names?|ref|file|path|dir|url|uri|endpoint|ids?|type|mode|kind|stdin|env|var|helper|provider|source|length|len"
    r"|size|dim|count|limit|ttl|timeout|seconds|expiry|expiration|enabled|required|index|idx|ratio|rate|prob"
)
# After one of these, a token is part of a model's vocabulary and a secret is a Kubernetes object's name.
_HARMLESS = re.compile(
    r"pad|eos|bos|eot|unk|sep|cls|class|mask|special|image|video|audio|vision|start|end|stop|blank|placeholder"
    r"|max|min|num|per|no|pull"
)
_NO_VALUE = {"", "true", "false", "yes", "no", "on", "off", "none", "null", "0", "1"}
# NVIDIA publishes these with its pretrained models.
_PUBLIC_KEYS = {"tlt_encode", "nvidia_tlt", "nvidia_tao"}
_PLACEHOLDER = re.compile(r"<[^<>]*>|\[[A-Z_]+\]|(?:s3|gs|az|hf|ngc)://[^\s@?]*|(?:\.{0,2}|~)/[\w./-]*")
_AWS_SECRET = re.compile(r"(?=.*[A-Z])(?=.*[0-9])[A-Za-z0-9/+]{40}")
# A manifest doubles each dollar sign for the kubelet.
_EXPANSION = r"\${1,4}\{[^{}\n]{0,200}+\}|\{\{[^{}\n]{0,300}+\}\}|\{%[^{}\n]{0,300}+\}"
_REFERENCE = re.compile(rf"{_EXPANSION}|\${{1,4}}(?:[A-Za-z_]\w*|[0-9])|\{{(?:job_id|results_dir)\}}")
_COMPUTED = re.compile(r"""\\?"?(?:\${1,4}\(|`)|[A-Za-z_][\w.]{0,100}+[\[(]["'\w)]""")
_FALLBACK = re.compile(r"\$\{(?:(\w++):?[-=]|oc\.env:\s*+(\w++)\s*+,)([^{}\n]*+)\}")
_NAME = re.compile(r"""(?<![\w.-])([\w.-]++)(\\?["']\]?)?([ \t]*+=(?!=)[ \t]*+|[ \t]*+:(?![-=?+/])[ \t]*+|[ \t]++)""")
_VALUE = re.compile(
    r"""\\"[^"\n]*+"|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|"""
    rf"""(?:{_EXPANSION}|[^\s"'`;&|,)}}])++"""
)
_SHAPES = re.compile(
    r"(?<![\w-])(?:nvapi-[\w-]{20,}|hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|xox[abeprs]-[\w-]{10,}|sk-(?=[\w-]{0,200}?[A-Za-z0-9]{16})[\w-]{20,}"
    r"|eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)"
)
# In each of these, the group is a credential unless it is a reference.
_PLACES = [
    re.compile(pattern)
    for pattern in (
        r"""://[^\s/:@"']*+:([^\s/@"']++)@""",
        r"""(?i)[?&](?:X-(?:Amz|Goog)-(?:Signature|Credential)|AWSAccessKeyId|Signature|sig)=([^\s&"']++)""",
        r"""(?i)\bAuthorization["']?[ \t]*+[:=][ \t]*+["']?(?:Bearer|Basic|Token|ApiKey)[ \t]++([^\s"'{]++)""",
        r"\bBearer[ \t]++((?=[\w.+/~-]{0,200}[0-9])[\w.+/~=-]{8,})",
        r"""\bcurl\b[^\n;|&]{0,300}?\s(?:-u|--user)[ =]["']?[^\s:"']{0,100}+:([^\s"'{]++)""",
        r"""\blogin\b[^\n;|&]{0,300}?\s-p[ \t=]*+["']?(?!-|[0-9]+:[0-9]+\s)([^\s"';|&{]++(?:\{[^{}\n]{0,200}\})?)""",
        r"\bAccountKey=([A-Za-z0-9+/]{20,}+=*)",
        r"\bwandb[ \t]++login[ \t]++(?:--relogin[ \t]++)?(\w{32,})",
        r"""\becho[ \t]++(?:-n[ \t]++)?["']?([^\s"'|]{1,4000}+)["']?[ \t]*+\|[^\n;|&]{0,200}?--password-stdin""",
    )
]
_ENV_ENTRY = re.compile(
    r"""\b(name|value)["']?:[ \t]*+("[^"\n]*+"|'[^'\n]*+'|[^\s,{}]++)\s*+,?\s*+["']?"""
    r"""(name|value)["']?:[ \t]*+("[^"\n]*+"|'[^'\n]*+'|(?:\$?\{[^}\n]{0,200}+\}+|[^\s,}])++)"""
)
_HOLDERS = (
    "args",
    "cfg",
    "conf",
    "config",
    "conn",
    "creds",
    "env",
    "opt",
    "options",
    "opts",
    "params",
    "self",
    "settings",
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{24,}+={0,2}")


def is_sensitive_name(name: str) -> bool:
    """Whether what is stored under this name is a credential."""
    if len(name) > 200 or "/" in name or not _HINT.search(name):
        return False
    text = " ".join(_WORD.findall(name)).lower()
    for found in _SENSITIVE.finditer(text):
        before, after = text[: found.start()].split(), text[found.end() :].split()
        if (after and _ABOUT.fullmatch(after[-1])) or (before and _HARMLESS.fullmatch(before[-1])):
            continue
        # Specs are full of token_mixer and its like; variables such as TOKEN_PROD are not.
        if not (found["token"] and after and not name.isupper()):
            return True
    return False


def is_literal(name: str, value: str) -> bool:
    """Whether a value under a sensitive name is more than references and placeholders."""
    value = value.strip()
    if value.lower() in _NO_VALUE or value in _PUBLIC_KEYS or _COMPUTED.match(value):
        return False
    if _PLACEHOLDER.fullmatch(value) and not _AWS_SECRET.fullmatch(value):
        return False
    if "token" in name.lower() and re.fullmatch(r"-?[0-9.]{1,7}", value):
        return False
    # A model's kind of token, such as `patch`. No service issues tokens that are one short word.
    if re.fullmatch(r"(?:\w+\.)*-*token", name) and re.fullmatch(r"[a-z]{1,10}(?:[-_][a-z]{1,10})?", value):
        return False
    if any(is_literal(name, found[3].strip("\"' ")) for found in _FALLBACK.finditer(value)):
        return True
    rest = _REFERENCE.sub("", value)
    if rest != value:
        rest = re.sub(r"^(?:Bearer|Basic)\b|^/[\w./-]*$", "", rest)
    return any(character.isalnum() for character in rest)


def has_token_shape(text: str) -> bool:
    return _SHAPES.search(text) is not None


def first_token_shape(text: str) -> int | None:
    """A header alone, as code that handles keys has it, is no key, and `hf_xxxxxxxx` is no token."""
    real = (found for found in _SHAPES.finditer(text) if len(set(found[0][5:])) > 5 and not _is_bare_header(found[0]))
    return next((found.start() for found in real), None)


def _is_bare_header(shape: str) -> bool:
    return shape.startswith("-----") and not re.match(r"-----[A-Z ]+-----(?:\s|\\[rn])+[\w+/:-]{8}", shape)


def line_of(text: str, start: int, end: int) -> int | None:
    """Of a credential in a text of several lines, or in a file that the text holds in base64."""
    if (start, end) == (0, len(text)) and _BASE64.fullmatch(text) and (decoded := _decoded(text)):
        text, start = decoded, min((span[0] for span in _plain_spans(decoded)), default=0)
    return text.count("\n", 0, start) + 1 if "\n" in text.strip() else None


def credential_spans(text: str) -> list[Span]:
    """Sorted, and with no two that overlap."""
    merged: list[Span] = []
    for start, end in sorted([*_plain_spans(text), *_encoded_spans(text)]):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _plain_spans(text: str) -> Iterator[Span]:
    yield from (found.span() for found in _SHAPES.finditer(text))
    for pattern in _PLACES:
        yield from (found.span(1) for found in pattern.finditer(text) if is_literal("", found[1]))
    for found in _FALLBACK.finditer(text):
        if is_sensitive_name(name := found[1] or found[2]) and is_literal(name, found[3].strip("\"' ")):
            yield found.span(3)
    for found in _ENV_ENTRY.finditer(text):
        name_group, value_group = (2, 4) if found[1] == "name" else (4, 2)
        name = found[name_group].strip("\"'")
        if found[1] != found[3] and is_sensitive_name(name) and is_literal(name, found[value_group].strip("\"'")):
            yield _inside_quotes(text, *found.span(value_group))
    yield from _assigned_spans(text)


def _encoded_spans(text: str) -> Iterator[Span]:
    for found in _BASE64.finditer(text):
        decoded = _decoded(found[0])
        if has_token_shape(decoded) or (len(decoded) < 200 and any(_plain_spans(decoded))):
            yield found.span()


def _decoded(digits: str) -> str:
    try:
        return base64.b64decode(digits.rstrip("=") + "==").decode()
    except ValueError:
        return ""


def _assigned_spans(text: str) -> Iterator[Span]:
    """`NAME=value`, `--name value` and `name: value`."""
    position = 0
    while found := _NAME.search(text, position):
        name, position, sign = found[1], found.end(), found[3].strip()
        if not (sign or (name.startswith("--") and not found[2])) or not is_sensitive_name(name):
            continue
        value = None if _COMPUTED.match(text, position) else _VALUE.match(text, position)
        if not value:
            continue
        position = value.end()
        start, end = _inside_quotes(text, *value.span())
        shell_quoted = sign == "=" and re.fullmatch(r"'\$\w[^']*'", value[0])
        if _is_assignment(text, found, value) and (shell_quoted or is_literal(name, text[start:end])):
            yield start, end


def _is_assignment(text: str, name: re.Match[str], value: re.Match[str]) -> bool:
    """Tells assignments from prose such as `no token: log in`, and from code such as `login(token=token)`."""
    sign, quoted = name[3].strip(), value[0][0] in "\"'\\"
    before = text[max(0, name.start() - 100) : name.start()].rstrip(" \t")[-1:]
    after = text[value.end() : value.end() + 100].lstrip(" \t")[:1]
    if not quoted and sign and _is_expression(name, value[0]):
        return False
    if not sign:
        return not value[0].startswith(("-", "<", ">", "\\"))
    if sign == ":":
        is_key = before in ("", "\n", "-", "{", ",", '"', "'") and (name[2] or name[3] != ":")
        return bool(is_key) and (quoted or after in ("", "\n", "#", ",", "}", '"', "'"))
    if name[3] in ("= ", "=\t") and not quoted:
        return False
    return quoted or not (before in ("(", ",") and after in (")", ",") and re.fullmatch(r"[A-Za-z_.]+", value[0]))


def _is_expression(name: re.Match[str], value: str) -> bool:
    """`args.password`, or a variable that is named after a credential, where a shell or YAML would not have it."""
    if not re.fullmatch(r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*", value):
        return False
    first, *rest = value.split(".")
    if rest:
        return first in _HOLDERS or _is_variable(rest[-1])
    is_code = name[2] or "." in name[1] or (name[3][0] in " \t" and "=" in name[3])
    return bool(is_code) and _is_variable(first)


def _is_variable(word: str) -> bool:
    return is_sensitive_name(word) and not re.search(r"[0-9]", word)


def _inside_quotes(text: str, start: int, end: int) -> Span:
    for quote in ('\\"', '"', "'"):
        if text.startswith(quote, start):
            start += len(quote)
            return start, end - len(quote) if text.endswith(quote, start, end) else end
    return start, end
