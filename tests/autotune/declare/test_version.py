"""A kernel's version follows what its code does, and nothing else."""

import importlib
import sys
import uuid

import pytest
import triton.language as tl
from triton.experimental.gluon import language as gl

from tiletune.autotune.declare.loading import load

KERNEL = """
import dataclasses, functools, types
import numpy, torch, triton
import triton.language as tl
import tiletune

{top}

@tiletune.tunable(space={{"b": {space}}}, inputs={inputs}, reference={reference}, {options})
def launch(x, *, b):
    {body}
"""
USUAL = {
    "top": "K = 1",
    "space": "[1]",
    "inputs": "lambda device, n: (torch.ones(n),)",
    "reference": "lambda x: x",
    "options": "",
    "body": "return K(x)",
}
FACTORY = "def make(a):\n    return lambda x: x * a\n"


@pytest.fixture
def version(tmp_path, monkeypatch):
    """The version of a kernel whose parts have `value` in the place of each §."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def version(value, neighbour="", **parts):
        folder = tmp_path / uuid.uuid4().hex
        folder.mkdir()
        (folder / "neighbour.py").write_text(neighbour.replace("§", value))
        (folder / "versioned.py").write_text(KERNEL.format(**USUAL | parts).replace("§", value))
        importlib.invalidate_caches()
        try:
            return load(f"{folder}/versioned.py:launch").version
        finally:
            sys.modules.pop("neighbour", None)
            sys.modules.pop("versioned", None)

    return version


CHANGES = {
    "the launcher": {"body": "return x * §"},
    "the reference": {"reference": "lambda x: x * §"},
    "the inputs": {"inputs": "lambda device, n: (torch.ones(n) * §,)"},
    "the tolerance": {"options": "tolerance=(0.§, 0)"},
    "a tolerance function": {"options": "tolerance=lambda n: n * §e-9"},
    "a module as the reference": {"reference": "torch.nn.Sequential(torch.nn.LeakyReLU(§))"},
    "a constant": {"top": "K = §"},
    "a Triton helper": {"top": "@triton.jit\ndef h(x): return x * §\n@triton.jit\ndef K(x): h(x)"},
    "a constexpr": {"top": "C = tl.constexpr(§)\n@triton.jit\ndef K(x): return x * C"},
    "a constexpr function": {"top": "@triton.constexpr_function\ndef K(x): return x * §"},
    "a heuristic": {"top": "@triton.heuristics({'E': lambda a: §})\n@triton.jit\ndef K(x): pass"},
    "a heuristic added later": {
        "top": "@triton.jit\ndef k(x): pass\nK = triton.heuristics({'E': lambda a: §})(k)"
    },
    "a recursive helper": {"top": "def K(x): return K(x) * §"},
    "a cached helper": {"top": "@functools.cache\ndef K(x): return §"},
    "a partial": {"top": "K = functools.partial(torch.add, other=§)"},
    "a closure": {"top": FACTORY + "K = make(§)"},
    "a closure's object": {"top": FACTORY, "reference": "make(types.SimpleNamespace(a=§))"},
    "a list that holds itself": {"top": FACTORY, "reference": "make((a := [§], a.append(a))[0])"},
    "which closure is which": {"top": FACTORY + "K, L = make(§), make(5 - §)", "body": "return K(x) - L(x)"},
    "a base class": {"top": "class B:\n    def f(self): return §\nclass K(B): pass"},
    "a dataclass": {"top": "@dataclasses.dataclass\nclass C:\n    a: int\nK = C(§)"},
    "a callable object": {"top": "K = torch.nn.LeakyReLU(§)"},
    "a custom operator": {
        "top": "@torch.library.custom_op('versioned::k', mutates_args=())\n"
        "def K(x: torch.Tensor) -> torch.Tensor: return x * §"
    },
    "a table": {"top": "K = {'a': §}"},
    "a table's item": {"top": "K = {}\nK['a'] = §"},
    "a table filled in a loop": {"top": "K = []\nfor i in range(§):\n    K.append(i)"},
    "a tensor under a condition": {"top": "if torch:\n    K = torch.tensor([§])"},
    "a registered function": {"top": "K = {}\ndef note(f): K[1] = f\n@note\ndef g(x): return x * §"},
    "another module's function": {
        "top": "import neighbour",
        "body": "return neighbour.f(x)",
        "neighbour": "def f(x): return x * §",
    },
    "another module's table": {"top": "from neighbour import K", "neighbour": "K = {}\nK['a'] = §"},
    "an import inside the launcher": {
        "body": "from neighbour import f; return f(x)",
        "neighbour": "def f(x): return x * §",
    },
}
NO_CHANGES = {
    "a comment": {"body": "return x  # §"},
    "a docstring": {"top": "def K(x):\n    'Version §.'\n    return x"},
    "a knob's values": {"space": "[1, §]"},
    "where": {"options": "where=lambda config, shape: config['b'] < §"},
    "flops": {"options": "flops=lambda n: § * n"},
    "a baseline": {"options": "baselines={'torch': lambda x: x * §}"},
    "code that is not reached": {"top": "K = 1\ndef other(): return §"},
    "the script's part": {"top": "K = {}\nif __name__ == '__main__':\n    K['a'] = §"},
    "a cache's content": {"top": "K = {}\ndef fill(a): K[a] = a\nfill(§)"},
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_to_what_the_code_does_makes_a_new_version(version, what):
    parts = CHANGES[what]
    assert version("2", **parts) == version("2", **parts) != version("3", **parts)


@pytest.mark.parametrize("what", NO_CHANGES)
def test_other_edits_keep_the_version(version, what):
    assert version("2", **NO_CHANGES[what]) == version("3", **NO_CHANGES[what])


@pytest.mark.parametrize("library", ["torch", "torch.Tensor", "torch.ops.aten", "numpy"])
def test_a_librarys_functions_are_told_apart(version, library):
    for parts in ({"reference": f"{library}.§"}, {"top": f"K = {library}.§"}):
        assert version("sin", **parts) != version("cos", **parts)


def test_an_alias_counts_by_its_line_so_that_a_librarys_renaming_changes_nothing(version, monkeypatch):
    top = "K = getattr(tl, 'renamed', tl.exp)"
    before = version("", top=top)
    monkeypatch.setattr(tl, "renamed", tl.log, raising=False)
    assert version("", top=top) == before


def test_gluons_barrier_is_one_function_under_both_of_its_names(version, monkeypatch):
    """Here it comes from another module, so no line of the kernel's own stands for it."""
    barrier = getattr(gl, "barrier", None) or gl.thread_barrier
    neighbour = f"from triton.experimental.gluon.language import {barrier.__name__} as K"

    def named(name):
        for function in (barrier, barrier.__wrapped__):
            monkeypatch.setattr(function, "__name__", name)
        return version("", neighbour, top="from neighbour import K")

    assert named("barrier") == named("thread_barrier") != named("another")
