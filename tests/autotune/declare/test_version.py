"""A kernel's version follows what its code does, and nothing else."""

import importlib
import sys
import uuid

import pytest
import torch
import triton.language as tl
from triton.experimental.gluon import language as gl

from tiletune.autotune.declare.loading import load
from tiletune.autotune.declare.version import code_version

KERNEL = """
import argparse, collections, configparser, contextlib, dataclasses, enum, functools, itertools, json
import logging, os, pathlib, time, types, typing, warnings
import numpy, torch, triton
import triton.language as tl
import tiletune

SETTING = pathlib.Path(__file__).with_name("setting.json")

def setting():
    return json.loads(SETTING.read_text())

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
TYPED = "(x: torch.Tensor) -> torch.Tensor"
LIBRARY = "lib = torch.library.Library('versioned', 'FRAGMENT')\nlib.define('k(Tensor x) -> Tensor')\n"
THROUGH_OPS = "return torch.ops.versioned.k(x)"


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """A kernel whose parts have `value` for each §. So have the variable GAIN and the file `setting.json`."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def unload():
        for module in filter(None, (sys.modules.pop(name, None) for name in ("neighbour", "versioned"))):
            if "lib" in vars(module):
                module.lib._destroy()
        for name in [
            name for name in torch._library.custom_ops.OPDEF_TO_LIB if name.startswith("versioned::")
        ]:
            torch._library.custom_ops.OPDEF_TO_LIB.pop(name)._destroy()
            torch._library.custom_ops.OPDEFS.pop(name, None)

    def kernel(value, neighbour="", **parts):
        unload()
        folder = tmp_path / uuid.uuid4().hex
        folder.mkdir()
        monkeypatch.setenv("GAIN", value)
        (folder / "setting.json").write_text(value)
        (folder / "neighbour.py").write_text(neighbour.replace("§", value))
        (folder / "versioned.py").write_text(KERNEL.format(**USUAL | parts).replace("§", value))
        importlib.invalidate_caches()
        return load(f"{folder}/versioned.py:launch")

    yield kernel
    unload()


@pytest.fixture
def version(kernel):
    return lambda *args, **parts: kernel(*args, **parts).version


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
    "another module's function, by its name": {
        "top": "import neighbour",
        "body": "return getattr(neighbour, 'f' + str(b))(x)",
        "neighbour": "def f1(x): return x * §",
    },
    "another module's setting, changed from here": {
        "top": "import neighbour\nneighbour.S['a'] = setting()\nK = neighbour.f",
        "neighbour": "S = {}\ndef f(x): return x * S['a']",
    },
    "a patched helper": {
        "top": "import neighbour\nneighbour.g = lambda: §\nK = neighbour.f",
        "neighbour": "def g(): return 1\ndef f(x): return x * g()",
    },
    "a table filled by a function": {"top": "K = {}\ndef fill(a): K[a] = a\nfill(§)"},
    "a cache's first entries": {
        "top": "T = {}\ndef fill(a): T[0] = a\nfill(§)",
        "body": "return T.setdefault(len(x), 1)",
    },
    "the order of a table": {"top": "K = {§: abs, 5 - §: abs}"},
    "a method of an Enum": {"top": "class E(enum.Enum):\n    A = 1\n    def f(self): return §\nK = E.A"},
    "a property": {
        "top": "class C:\n    @property\n    def a(self): return §\nK = C()",
        "body": "return K.a",
    },
    "a class that only looks like a NamedTuple": {"top": "class K:\n    _fields = property(lambda self: §)"},
    "a static method": {"top": "class K:\n    @staticmethod\n    def f(): return §", "body": "return K.f()"},
    "a method added later": {"top": "class K: pass\nK.f = lambda self: §"},
    "an autograd function": {
        "top": "class K(torch.autograd.Function):\n    @staticmethod\n    def forward(ctx, x): return x * §",
        "body": "return K.apply(x)",
    },
    "a context manager": {"top": "@contextlib.contextmanager\ndef K(x): yield §"},
    "a case of singledispatch": {
        "top": "@functools.singledispatch\ndef K(x): pass\n@K.register(int)\ndef _(x): return §"
    },
    "a function with no source": {"top": "exec('def K(x): return (lambda: §)()')"},
    "a global that a lambda's parameter hides": {"top": "K = §", "body": "return (lambda K: K)(K)"},
    "custom_op behind torch.ops": {
        "top": f"@torch.library.custom_op('versioned::k', mutates_args=())\ndef k{TYPED}: return x * §",
        "body": THROUGH_OPS,
    },
    "custom_op under a computed name": {
        "top": f"def k{TYPED}: return x * §\n"
        "op = torch.library.custom_op('versioned' + '::' + chr(107), k, mutates_args=())",
        "body": THROUGH_OPS,
    },
    "an operator's kernel for one device": {
        "top": f"@torch.library.custom_op('versioned::k', mutates_args=())\ndef k{TYPED}: return x + 1\n"
        "@k.register_kernel('cpu')\ndef _(x): return x * §",
        "body": THROUGH_OPS,
    },
    "triton_op behind torch.ops": {
        "top": "@triton.jit\ndef h(x): return x * §\n"
        "@torch.library.triton_op('versioned::k', mutates_args=())\n"
        f"def k{TYPED}: torch.library.wrap_triton(h)[1,](x)",
        "body": "return torch.ops.versioned.k.default(x)",
    },
    "Library.impl in another module": {
        "top": "import neighbour",
        "body": THROUGH_OPS,
        "neighbour": f"import torch\n{LIBRARY}def f(x): return x * §\nlib.impl('k', f, 'CPU')",
    },
    "Library.impl in a loop": {
        "top": LIBRARY + "T = {'k': lambda x: x * §}\nfor n, f in T.items():\n    lib.impl(n, f, 'CPU')",
        "body": THROUGH_OPS,
    },
    "an operator under an alias": {
        "top": LIBRARY
        + "@torch.library.impl(lib, 'k', 'CPU')\ndef f(x): return x * §\nK = torch.ops.versioned.k"
    },
    "the condition of an assertion": {"body": "assert len(x) > §, 'no'"},
    "an argument of one's own check": {"top": "def _check(x, n): x.mul_(n)", "body": "_check(x, §)"},
    "a layout in a constexpr": {"top": "K = tl.constexpr(itertools.repeat(§))"},
    "a large tensor's line": {"top": "K = torch.full((1 << 21,), §.0)"},
    # No line of the source differs from here on.
    "a setting in a dict": {"top": "K = {'a': setting()}"},
    "a setting read by key": {"top": "S = {'a': {'b': setting()}}", "body": "return S['a'].get('b')"},
    "a setting in a list": {"top": "K = [setting()]"},
    "a setting in a set": {"top": "K = {setting(), 'a'}"},
    "a class attribute": {"top": "class S:\n    a = setting()", "body": "return S.a"},
    "a base class's attribute": {"top": "class B:\n    a = setting()\nclass K(B): pass"},
    "a private class attribute": {"top": "class K:\n    _a = setting()\n    def f(self): return self._a"},
    "a dataclass's field": {"top": "@dataclasses.dataclass\nclass C:\n    a: int\nK = C(setting())"},
    "a dataclass's default": {"top": "@dataclasses.dataclass\nclass K:\n    a: int = setting()"},
    "a slot": {"top": "@dataclasses.dataclass(slots=True)\nclass C:\n    a: int\nK = C(setting())"},
    "a NamedTuple's default": {"top": "class K(typing.NamedTuple):\n    a: int = setting()"},
    "a private attribute": {
        "top": "class C:\n    def __init__(self): self._a = setting()\n"
        "    def __call__(self, x): return x * self._a\nK = C()"
    },
    "what a setter has set": {
        "top": "class C:\n    def set(self, a): self.a = a\n    def __call__(self, x): return x * self.a\n"
        "K = C()\nK.set(setting())"
    },
    "a global that a function has set": {
        "top": "K = 1\ndef use(a):\n    global K\n    K = a\nuse(setting())"
    },
    "a setting beside a counter": {"top": "K = {'a': setting(), 'n': 0}", "body": "K['n'] += 1; return K"},
    "a setting beside a cache": {
        "top": "class C:\n    def __init__(self): self.a, self.seen = setting(), {}\n"
        "    def __call__(self, x): return self.seen.setdefault(len(x), self.a)\nK = C()"
    },
    "a copy that is changed": {"top": "S = {'a': setting()}", "body": "s = S.copy(); s[b] = 1; return s"},
    "an Enum's value": {"top": "class K(enum.Enum):\n    A = setting()"},
    "the member of an Enum": {"top": "K = enum.Enum('E', 'A B C')(setting())"},
    "a namespace": {"top": "K = argparse.Namespace(a=setting())"},
    "a ConfigParser": {"top": "K = configparser.ConfigParser()\nK['s'] = {'a': setting()}"},
    "a function's attribute": {"top": "def f(): pass\nf.a = setting()", "body": "return f.a"},
    "a default argument": {"top": "def K(x, s={'a': setting()}): return s"},
    "a closure's table": {"top": FACTORY + "K = make({'a': setting()})"},
    "a small tensor": {"top": "K = torch.tensor([setting()]).bfloat16()"},
    "a small array": {"top": "K = numpy.array([setting()])"},
    "a module's buffer": {"top": "K = torch.nn.Module()\nK.register_buffer('a', torch.tensor(setting()))"},
    "a table that a kernel reads": {
        "top": "T = torch.tensor([setting()])\n@triton.jit\ndef k(x, t): tl.store(x, tl.load(t))",
        "body": "k[1,](x, T)",
    },
    "the choice of a function": {
        "top": "K = [torch.nn.functional.relu, torch.nn.functional.silu][setting() - 2]"
    },
    "the choice of a lambda": {"top": "T = [lambda x: x, lambda x: -x]\nK = T[setting() - 2]"},
    "the choice of a library": {"top": "K = [numpy, torch][setting() - 2]", "body": "return K.exp(x)"},
    "a variable read in the call": {"body": "return x * int(os.environ.get('GAIN', 1))"},
    "a variable read by a helper": {
        "top": "@functools.cache\ndef number(name): return int(os.getenv(name))",
        "body": "return x * number('GAIN')",
    },
    "a variable that starts a counter": {"top": "K = int(os.environ['GAIN'])", "body": "global K; K += 1"},
    "a file read in the call": {"body": "return x * setting()"},
    "a file opened in the call": {"body": "return json.load(open(SETTING))"},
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
    "an annotation": {"top": "def K(x: 'T§') -> 'T§':\n    y: 'T§' = x\n    return y"},
    "a field's annotation": {"top": "@dataclasses.dataclass\nclass K:\n    a: 'T§' = 1"},
    "a class's docstring": {"top": "class K:\n    'Version §.'"},
    "the wording of an error": {"body": "raise ValueError(f'{x} is not §')"},
    "a message made first": {"body": "message = 'not §'; raise ValueError(message)"},
    "the wording of an assertion": {"body": "assert x, 'not §'"},
    "the wording of a static assertion": {"top": "@triton.jit\ndef K(x): tl.static_assert(x, 'not §')"},
    "the wording of a warning": {"body": "warnings.warn('slow §')"},
    "another tunable's space": {
        "top": "@tiletune.tunable(space={'c': [§]}, inputs=lambda device: (), reference=abs)\n"
        "def K(x, *, c): pass"
    },
    "a setting that is not read": {"top": "S = {'a': 1, 'log': os.getenv('GAIN')}", "body": "return S['a']"},
    "an attribute that is not read": {
        "top": "class C:\n    def __call__(self, x): return x\nK = C()\nK.requests = int(os.getenv('GAIN'))"
    },
    "random weights": {"top": "def draw(): return torch.randn(4)\nK = draw()"},
    "a layer's weights": {"top": "K = torch.nn.Linear(4, 4)"},
    "the time of the import": {"top": "K = time.time_ns()"},
    "the folder": {"top": "K = SETTING.parent"},
}
PAIRS = {
    "a library under an alias": ("import numpy as K", "import torch as K"),
    "a module of one library": ("from torch import fft as K", "from torch import special as K"),
    "a namesake in another library": ("from numpy import exp as K", "from torch import exp as K"),
    "a constexpr parameter": ("@triton.jit\ndef K(n): pass", "@triton.jit\ndef K(n: tl.constexpr): pass"),
    "a parameter's width": ("@triton.jit\ndef K(n: tl.int32): pass", "@triton.jit\ndef K(n: tl.int64): pass"),
    "the type of an error": ("def K(x): raise KeyError('no')", "def K(x): raise IndexError('no')"),
}
COUNTER = "class C:\n    n = 0\n    def __call__(self, x): {}\nK = C()"
RUN_TIME_STATE = {
    "a cache": {"top": "T = {}", "body": "T[len(x)] = x"},
    "a cache under an alias": {"top": "T = {}", "body": "t = T; t.setdefault(len(x), []).append(b)"},
    "a cache that a helper fills": {"top": "T = {}\ndef K(t, n): t[n] = n", "body": "K(T, len(x))"},
    "a cache that a helper returns": {"top": "T = {}\ndef K(): return T", "body": "K()[len(x)] = 1"},
    "a cache for each device": {"top": "T = {'cpu': {}}", "body": "T[x.device.type][len(x)] = 1"},
    "a cache of functions": {"top": "T = {}\n" + FACTORY, "body": "return T.setdefault(len(x), make(b))(x)"},
    "another module's cache": {"top": "from neighbour import T", "body": "T[b] = 1", "neighbour": "T = {}"},
    "a cache in a default": {"top": "def K(x, seen={}): seen[len(x)] = 1"},
    "a decorator's cache": {
        "top": "def memo(f):\n    seen = {}\n    return lambda x: seen.setdefault(len(x), f(x))\n"
        "@memo\ndef K(x): return x"
    },
    "a cache that an object is given": {
        "top": "T = {}\nclass C:\n    def __init__(self, t): self.t = t\n    def f(self, n): self.t[n] = n",
        "body": "C(T).f(len(x))",
    },
    "a defaultdict": {"top": "T = collections.defaultdict(list)", "body": "T[len(x)]"},
    "functools.cache": {"top": "@functools.cache\ndef K(x): return 1"},
    "a cached property": {
        "top": "class C:\n    @functools.cached_property\n    def a(self): return 1\nK = C()",
        "body": "return K.a",
    },
    "a list of calls": {"top": "T = []", "body": "T.append(time.time())"},
    "a global counter": {"top": "N = 0", "body": "global N; N += 1"},
    "a global made on first use": {"body": "global T; T = torch.randn(4); return T"},
    "another module's counter": {"top": "import neighbour", "body": "neighbour.N += 1", "neighbour": "N = 0"},
    "a closure's counter": {
        "top": "def make(n=0):\n    def f(x):\n        nonlocal n\n        n += 1\n    return f\nK = make()"
    },
    "a function's counter": {"top": "def K(x): K.n += 1\nK.n = 0"},
    "an object's counter": {"top": COUNTER.format("self.n += 1")},
    "a class's counter": {"top": COUNTER.format("type(self).n += 1")},
    "a counter set by name": {"top": COUNTER.format("setattr(self, 'n', self.n + 1)")},
    "a counter in an object's dict": {"top": COUNTER.format("self.__dict__['m'] = time.time()")},
    "counters in a table": {"top": COUNTER.format("self.n += 1") + "\nT = [K]", "body": "[f(x) for f in T]"},
    "itertools.count": {"top": "N = itertools.count()", "body": "next(N)"},
    "a module's last input": {
        "top": "class M(torch.nn.Module):\n    def forward(self, x): self.last = x\n"
        "K = torch.nn.Sequential(M())"
    },
    "a cache behind torch.ops": {
        "top": LIBRARY + "T = {}\ndef f(x): return T.setdefault(len(x), x + 1)\nlib.impl('k', f, 'CPU')",
        "body": THROUGH_OPS,
    },
    "a scratch tensor": {"top": "T = torch.zeros(8)", "body": "T[:4].copy_(x)"},
    "a tensor given as out": {"top": "T = torch.zeros(4)", "body": "torch.add(x, 1, out=T)"},
    "a tensor that a kernel writes": {
        "top": "T = torch.zeros(4, device='cuda' if torch.cuda.is_available() else 'cpu')\n"
        "@triton.jit\ndef h(p): tl.atomic_add(p + 1, 1.0)\n@triton.jit\ndef k(t): h(t + 1)",
        "body": "k[1,](T)",
    },
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_to_what_the_code_does_makes_a_new_version(version, what):
    parts = CHANGES[what]
    assert version("2", **parts) == version("2", **parts) != version("3", **parts)


@pytest.mark.parametrize("what", NO_CHANGES)
def test_other_edits_keep_the_version(version, what):
    assert version("2", **NO_CHANGES[what]) == version("3", **NO_CHANGES[what])


@pytest.mark.parametrize("what", PAIRS)
def test_what_a_name_stands_for_counts(version, what):
    first, second = (version("2", top=top, body="return K.exp(x)") for top in PAIRS[what])
    assert first != second


def test_the_order_of_definitions_does_not_count(version):
    lines = ["def f(): return 1", "def g(): return 2", "class K:\n    def a(self): f()\n    def b(self): g()"]
    moved = ["class K:\n    def b(self): g()\n\n    def a(self): f()", *lines[1::-1]]
    assert version("2", top="\n".join(lines)) == version("2", top="\n\n".join(moved))


@pytest.mark.parametrize("what", RUN_TIME_STATE)
def test_a_program_that_has_run_for_a_while_agrees_with_a_new_one(kernel, what):
    launch = kernel("2", **RUN_TIME_STATE[what]).launch
    before = code_version(launch)
    for b in (1, 2):
        launch(torch.full((4,), 2.0 + b), b=b)
    assert code_version(launch) == before


def test_a_flag_that_asks_about_a_release_counts_by_its_line(version, monkeypatch):
    top = "K = tl.constexpr(hasattr(tl, 'new_thing'))"
    before = version("", top=top)
    monkeypatch.setattr(tl, "new_thing", tl.log, raising=False)
    assert version("", top=top) == before


def test_the_rank_of_a_process_does_not_count(version, monkeypatch):
    body = "return x.to(int(os.environ.get('LOCAL_RANK', 0)))"
    before = version("", body=body)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert version("", body=body) == before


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
