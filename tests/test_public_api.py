"""The public API has typed signatures and numpydoc docstrings whose examples run."""

import doctest
import inspect
import pydoc
import re
from dataclasses import fields

import pytest

import foldwise as fw
from foldwise.flows.runtime.options import Options

FUNCTIONS = [name for name in fw.__all__ if inspect.isfunction(getattr(fw, name))]
JOBS = "fit cross_validate cross_val_score search predict transform score explain recommend study"


@pytest.mark.parametrize("name", fw.__all__)
def test_docstring_examples_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    member = getattr(fw, name)
    for example in doctest.DocTestFinder().find(member, name, globs={name: member}):
        assert not runner.run(example).failed


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_documents_and_annotates_every_parameter(name):
    function = getattr(fw, name)
    signature, docstring = inspect.signature(function), inspect.getdoc(function)
    entries = re.findall(r"(?m)^(\S.*?) :", docstring)
    documented_names = set(re.findall(r"\w+", " ".join(entries)))
    for parameter in signature.parameters.values():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert parameter.annotation is not parameter.empty
        assert parameter.name in documented_names
    assert signature.return_annotation is None or "Returns\n-------" in docstring
    assert "Examples\n--------" in docstring
    assert not re.search(r"(?m)^\$\w+", docstring)


@pytest.mark.parametrize("name", JOBS.split())
def test_help_shows_every_job_option(name):
    job = getattr(fw, name)
    text = " ".join(pydoc.plaintext.document(job).split())
    for option in fields(Options):
        assert inspect.signature(job).parameters[option.name].default == option.default
        assert option.metadata["help"] in text


def test_job_options_type_matches_options_fields():
    assert fw.JobOptions.__annotations__ == {option.name: option.type for option in fields(Options)}
