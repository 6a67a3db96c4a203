"""Every call that the release's signatures allowed is still allowed, and means the same."""

import json

import pytest

from tests.stored.public_api import describe, parameters_of


def breaks(old, new):
    """The parameters for which a call that fitted `old` no longer fits `new`."""
    if old is None or new is None:
        return [] if old is None else ["all"]
    kinds = {kind for _, kind, _ in new}
    positional = [p for p in new if p[1].startswith("POSITIONAL")]
    by_name = {p[0]: p for p in new if "KEYWORD" in p[1]}
    broken, matched = [], set()
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR"):
            broken += [name] * (kind not in kinds)
            continue
        by_place = positional[place] if place < len(positional) else None
        found = by_place if kind == "POSITIONAL_ONLY" else by_name.get(name)
        moved = kind == "POSITIONAL_OR_KEYWORD" and found != by_place
        if found is None or moved or default not in (None, found[2]):
            broken.append(name)
        else:
            matched.add(found[0])
    required = [name for name, kind, default in new if default is None and "VAR" not in kind]
    return sorted({*broken, *(name for name in required if name not in matched)})


def test_the_releases_names_and_signatures_are_accepted(stored):
    released, current = json.loads((stored / "api.json").read_text()), describe(inherited=True)
    assert {"jitgen.sum", "jitgen.generator.Vectors.fold", "stream.reset"} <= released.keys()
    assert [name for name in released if name not in current] == []
    broken = {name: breaks(old, current[name]) for name, old in released.items()}
    assert {name: parameters for name, parameters in broken.items() if parameters} == {}


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, c=2, d=3, *, e=4: None, []),
        (lambda a, b=1: None, ["c"]),
        (lambda a, b=0, *, c=2: None, ["b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda x, b=1, *, c=2: None, ["a", "x"]),
        (lambda a, b=1, *, c=2, d: None, ["d"]),
    ],
)
def test_a_changed_signature_is_noticed(new, broken):
    assert breaks(parameters_of(lambda a, b=1, *, c=2: None), parameters_of(new)) == broken
