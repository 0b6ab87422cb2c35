"""Stored names come from the table, and the table matches the classes."""

import dataclasses
import importlib
import io
import json
import pkgutil

import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.files import results
from jaxsmc.filters.methods import Method
from jaxsmc.source import Source
from jaxsmc.storage import archive, schema
from jaxsmc.storage.schema import STORED_CLASSES, StoredClass, find_entry
from jaxsmc.storage.settings import describe
from tests.storage import cases

pytestmark = pytest.mark.quick

# Base classes, and classes that only the library instantiates once a run has been identified.
NEVER_STORED = {
    "Alphabet",
    "FadingLink",
    "Labelled",
    "Method",
    "ParticleMethod",
    "ThinnedKalman",
}


def list_subclasses(cls):
    return [cls, *(item for child in cls.__subclasses__() for item in list_subclasses(child))]


def list_nested_dataclasses(value):
    if isinstance(value, list | tuple):
        return [cls for item in value for cls in list_nested_dataclasses(item)]
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        return []
    return [type(value), *list_nested_dataclasses(list(vars(value).values()))]


def is_built_in(cls):
    return cls.__module__.startswith("jaxsmc.")


def test_every_built_in_source_channel_and_method_has_an_entry():
    for module in pkgutil.walk_packages(smc.__path__, "jaxsmc."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    missing = {
        cls.__name__
        for base in (Source, smc.Model, Method)
        for cls in list_subclasses(base)
        if is_built_in(cls) and dataclasses.fields(cls) and not find_entry(cls)
    }
    assert {name for name in missing if not name.startswith("_")} <= NEVER_STORED


def test_every_saved_or_nested_class_has_an_entry():
    nested = list_nested_dataclasses(list(cases.make_described_objects().values()))
    classes = filter(is_built_in, [*results._CLASSES, *nested])
    assert [cls for cls in classes if not find_entry(cls)] == []


@pytest.mark.parametrize("entry", STORED_CLASSES, ids=lambda entry: entry.name)
def test_entry_matches_the_fields_of_its_class(entry):
    cls = pkgutil.resolve_name(f"jaxsmc.{entry.path}")
    assert find_entry(cls) is entry
    assert [other.name for other in STORED_CLASSES].count(entry.name) == 1
    assert {*entry.renamed, *entry.constants} <= entry.attributes.keys()
    attributes = [*filter(None, entry.attributes.values()), *entry.unstored]
    assert sorted(attributes) == sorted(field.name for field in dataclasses.fields(cls))
    without_default = {
        field.name
        for field in dataclasses.fields(cls)
        if field.default is field.default_factory is dataclasses.MISSING
    }
    assert cls not in results._CLASSES or without_default.isdisjoint(entry.unstored)


@pytest.fixture
def refactored_class(monkeypatch):
    """A class stored as `Old(size, terms, cost)`, after every kind of refactoring."""

    @dataclasses.dataclass(frozen=True)
    class Refactored:
        term_count: int
        size: int
        cache: list = dataclasses.field(default_factory=list)

    entry = StoredClass(
        "Old", "", "size terms cost", {"terms": "term_count"}, {"cost": 1.5}, ("cache",)
    )
    monkeypatch.setitem(schema._ENTRIES_BY_PATH, f"{__name__}.{Refactored.__qualname__}", entry)
    return Refactored


def test_refactoring_does_not_change_the_description(refactored_class):
    assert describe(refactored_class(2, 8, ["value"])) == "Old(size=8, terms=2, cost=1.5)"
    assert describe(refactored_class) == "Old"


def test_refactoring_does_not_change_the_description_of_a_user_subclass(refactored_class):
    @dataclasses.dataclass(frozen=True)
    class Subclass(refactored_class):
        gain: float = 0.5

    assert describe(Subclass(2, 8)) == "Subclass(size=8, terms=2, cost=1.5, gain=0.5)"


def test_refactoring_does_not_change_the_archive(refactored_class):
    archive.write(buffer := io.BytesIO(), "result", refactored_class(2, 8, [1]), [refactored_class])
    buffer.seek(0)
    header = json.loads(np.load(buffer)["jaxsmc"].tobytes())
    assert header["content"] == {"object": ["Old", {"dict": {"size": 8, "terms": 2, "cost": 1.5}}]}
    assert archive.read(buffer, "result", [refactored_class]) == refactored_class(2, 8, [])


def test_user_class_with_a_built_in_name_is_described_by_its_own_fields():
    @dataclasses.dataclass
    class AWGN:
        variance: float

    assert describe(AWGN(0.25)) == "AWGN(variance=0.25)"


def test_user_mixin_fields_keep_the_dataclass_order():
    class Mixin(smc.Model):
        gain: float

    class MixinFirst(Mixin, smc.AWGN):
        pass

    class MixinLast(smc.AWGN, Mixin):
        pass

    assert describe(MixinFirst(snr_db=1, gain=2)) == "MixinFirst(snr_db=1, gain=2)"
    assert describe(MixinLast(snr_db=1, gain=2)) == "MixinLast(gain=2, snr_db=1)"


def test_archive_rejects_a_class_without_an_entry():
    with pytest.raises(NotImplementedError, match=r"UserChannel.*has no entry"):
        archive.write(io.BytesIO(), "result", cases.UserChannel(0.1, 10), [cases.UserChannel])
