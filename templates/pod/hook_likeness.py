"""Recognises a training of an earlier attempt, also if its names were drawn anew, as a time or a random id is.

Its settings must be the same, and its names may differ only in parts that look drawn. That is enough for a job's one
unfinished training. Otherwise the script may have passed over what it had finished, so it must have the very same
names, or start from the same weights and data. Only digests are stored, since an argument may be a credential.
"""

import collections
import contextlib
import itertools
import json
import re
import types

from . import hook_saves as saves

_VARYING = re.compile(r"resume|rank|time|port|world|node|device|(^|_)id$|^(run_name|logging_dir)$")
_NAMING_FLAG = re.compile(r"--?[-\w.]*(name|id|dir|folder|path|out|output|version|tag)$", re.IGNORECASE)
_RUNS_FLAG = re.compile(r"--?([-\w.]*[-_.])?run[-_.]?(name|id)$")
_MOMENT = re.compile(
    r"(?<![^\W_])(20\d\d[-_.]?\d\d[-_.]?\d\d([-_T/ .:]*\d\d){0,3}[.\d]*|1\d{9}[.\d]*|\d\d([-_:.]\d\d){2,5})(?![^\W_])"
    r"|\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b|(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[-_ ]*\d\d?([-_:. ]\d\d)*"
)
_SURELY_DRAWN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|tmp[a-z0-9_]{8}|version_\d+")
_WORD = re.compile(r"seed[-_=]?\d+|\d+\.\d+|[^\W_]+")
_LOOKS_DRAWN = re.compile(
    r"(?!(19|20)\d\d$|\d*00$|1024$|2048$|4096$|8192$)\d{4,}$"  # A process id, but no year and no size.
    r"|(?=\w{6})(\w*[a-z]\d+[a-z]|\w*\d[a-z]+\d|(?!\d+$)[0-9a-f]+$)"
    r"|(?=\w{8})\w*[^\Waeiouy]{5}(?<!\d{2})",
    re.IGNORECASE,
)
_ANY_DRAW = f" {'0a' * 20} "
_SAMPLES, _MOST_VALUES = 16, 5000


def describe(model, settings, folders, data):
    """`settings` are mappings, of which the plain values count."""
    exact, names, runs = _split_arguments()
    folders = list(map(saves.in_results, folders))
    sample = list(itertools.islice(_values_in(data), _MOST_VALUES))
    for name, value in itertools.chain(*(each.items() for each in settings)):
        if isinstance(value, (int, float, str)) and not _VARYING.search(str(name)):
            (names if isinstance(value, str) else exact).append(f"{name}={value}")
    words = [word for name in [*names, *map(str, folders)] for word in _words(name, runs)]
    structure = re.sub(r"0x[0-9a-f]+", "", repr(model))
    # Reading a sharded one would need the other ranks.
    own = [each for each in model.parameters() if type(each).__name__ == "Parameter" and not each.is_meta]
    weights = [each.detach().flatten()[:_SAMPLES].tolist() for each in own]
    return {
        "settings": saves.digest([exact, structure, saves.places()]),
        "words": [
            [saves.digest(word), 0 if word.isdigit() else len(word), bool(_LOOKS_DRAWN.match(word))] for word in words
        ],
        "names": saves.exact_digest([folders, saves.arguments()]),
        "data": saves.exact_digest(sample),
        "start": saves.exact_digest([weights, sample]) if weights else None,
    }


def _split_arguments():
    """Those that must be the same, those that name something, and the run's own names."""
    exact, names, runs, flag = [], [], [], ""
    for word in saves.arguments():
        if "=" in word:
            flag, _, word = word.partition("=")
            exact.append(flag)
        if word.startswith("-"):
            exact.append(word)
        elif _RUNS_FLAG.match(f"-{flag.lstrip('-')}"):
            runs.append(word)
        else:
            (names if "/" in word or _NAMING_FLAG.match(f"-{flag.lstrip('-')}") else exact).append(word)
        flag = word if word.startswith("-") else ""
    return exact, names, runs


def _words(name, runs):
    for run in filter(None, runs):
        name = re.sub(rf"(?<![^\W_]){re.escape(run)}(?![^\W_])", "", name)
    name = _SURELY_DRAWN.sub(_ANY_DRAW, saves.without_ids(name))
    return _WORD.findall(_MOMENT.sub(_ANY_DRAW, name))


def _values_in(data):
    """A sample of what the objects hold. Reading an item could draw random numbers, or open a file before a fork."""
    waiting, seen = collections.deque([data]), {}
    while waiting:
        each = waiting.popleft()
        if isinstance(each, (int, float, str, range)):
            yield each
        elif id(each) not in seen:
            seen[id(each)] = each
            yield type(each).__name__
            waiting.extend(_parts_of(each))


def _parts_of(each):
    package = type(each).__module__.partition(".")[0]
    if package in ("pandas", "pathlib"):
        return [repr(each)]
    if isinstance(each, dict):
        return [len(each), *itertools.islice(each.values(), 4 * _SAMPLES)]
    is_array = package in ("torch", "numpy") and hasattr(each, "ndim")
    if is_array and not each.ndim:
        return [each.item()]
    if is_array or isinstance(each, (list, tuple)):
        return [len(each), *(each[at] for at in range(0, len(each), len(each) // _SAMPLES + 1))]
    held = {} if isinstance(each, (type, types.ModuleType)) else getattr(each, "__dict__", {})
    return [value for name, value in held.items() if "trainer" not in name and not _VARYING.search(name)]


def _are_drawn_alike(one, other):
    """A word is its digest, its length (0 for a number), and whether it looks drawn, as most draws do."""
    return one[0] == other[0] or ((one[2] or other[2]) and (one[1] == other[1] or (one[2] and other[2])))


def _is_alike(one, other):
    is_same = one["settings"] == other["settings"] and len(one["words"]) == len(other["words"])
    return is_same and all(map(_are_drawn_alike, one["words"], other["words"]))


def _read(file):
    file.seek(0)
    for line in file:
        with contextlib.suppress(ValueError):  # A pod died while it wrote.
            yield json.loads(line)


def _match(key, now, earlier, kinds):
    """The key of the earlier training that this one is, if any."""
    own = [each for each in earlier if each["run"] == now["run"]]
    is_only = "final" not in kinds.values() and not any(each["stage"] for each in earlier)
    # Once the script has passed over a training, the order says nothing.
    is_in_order = all(each["key"] == each["by_order"] for each in own if saves.are_namesakes(each["key"], key))
    free = kinds.keys() - {each["key"] for each in own}

    def evidence(each):
        starts_alike = bool(now["start"]) and each["start"] == now["start"]
        return each["names"] == now["names"], starts_alike, each["data"] == now["data"], each["key"] == key

    def fits(each):
        has_names, starts_alike, has_data, has_place = evidence(each)
        if saves.are_namesakes(each["key"], key):
            return is_only or starts_alike or (has_names and (has_data or (has_place and is_in_order)))
        return each["stage"] == now["stage"] and (is_only or starts_alike) and _is_alike(each, now)

    fitting = [each for each in reversed(earlier) if each["key"] in free and fits(each)]
    return max(fitting, key=evidence)["key"] if fitting else None


def key_to_go_on_with(key, stage, description, kinds):
    """`kinds` has the last kind of each key in the index. It adds this training to those that later attempts know."""
    saves.FOLDER.mkdir(parents=True, exist_ok=True)
    now = {"run": saves.this_run(), "stage": stage, "by_order": key, **description}
    with (saves.FOLDER / "likenesses").open("a+") as file:
        earlier = list(_read(file))
        is_anothers = key in kinds and any(each["key"] == key for each in earlier)
        key = _match(key, now, earlier, kinds) or (f"{key}x{len(earlier)}" if is_anothers else key)
        file.write("\n" + json.dumps({"key": key, **now}) + "\n")
    return key
