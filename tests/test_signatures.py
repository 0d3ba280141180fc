"""What `help` shows."""

import inspect

import cohercast as cc


def public_functions():
    for module in (cc, cc.frames, cc.report):
        for value in (getattr(module, name) for name in module.__all__):
            members = inspect.getmembers(value) if inspect.isclass(value) else [("function", value)]
            for name, member in members:
                public = name == "__init__" or not name.startswith("_")
                function = inspect.isroutine(member) and callable(member)  # a cached property is a routine too
                if public and function and "cohercast" in str(getattr(member, "__module__", "")):
                    yield member


def test_signatures_do_not_spell_out_numpy_types():
    signatures = {f.__qualname__: str(inspect.signature(f)) for f in public_functions()}
    assert len(signatures["score"]) < 400
    assert not [name for name, text in signatures.items() if "numpy." in text]
