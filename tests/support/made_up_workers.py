"""Workers whose results a test decides, so that thousands of real sweeps and validations take seconds."""

import contextlib
from types import SimpleNamespace

import torch

import tiletune
from tiletune.autotune.declare import runtime
from tiletune.autotune.declare.space import candidates
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Status, Timing, Trial, Workload
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.work import LoadedKernel, Race, SearchPlan
from tiletune.autotune.workers.pool import WorkerPool

TARGET = "made_up.py:knobs"


def knobs_kernel(version, space, nearest=None):
    """A kernel that returns the configuration it is launched with."""
    declare = tiletune.tunable(
        name="knobs",
        space=space,
        inputs=lambda device, n: (torch.ones(n),),
        reference=lambda x: x,
        key=lambda x: {"n": x.numel()},
        nearest=nearest,
    )
    kernel = declare(lambda x, **knobs: Config(knobs))
    kernel.version = version
    return kernel


class MadeUpWorkers:
    """`outcome(version, n, config)` gives a latency, or the status of a failure."""

    timeout_s = 60.0
    compilers = SimpleNamespace(count=1)

    def __init__(self, kernel, outcome):
        self.kernel, self.outcome = kernel, outcome
        self.device, self.environment = runtime.describe(torch.device("cpu")), runtime.environment()
        self.devices, self.workers = [self.device], [self]

    def load(self, _):
        return LoadedKernel(
            Schema.from_json(self.kernel.schema.to_json(), TARGET), self.kernel.version, "made_up.py"
        )

    def prepare(self, method, *arguments):
        return getattr(self, method.__name__)(*arguments)

    def plan(self, target, shape, device, fixed, may_sample):
        configs = candidates(self.kernel.schema, shape, fixed, None)
        return SearchPlan(configs, False, self.kernel.complete({}, shape, device))

    def other_shapes(self, target, shape):
        return []

    def workload(self, target, shape):
        return Workload()

    def complete(self, target, shape, device, config):
        known = {knob: value for knob, value in config.items() if knob in self.kernel.schema.space}
        return self.kernel.complete(known, shape, device)

    def worker(self, device):
        return contextlib.nullcontext(self)

    def compiled(self, worker, inputs, configs, timeout_s):
        return configs

    check, check_elsewhere = WorkerPool.check, WorkerPool.check_elsewhere

    def trial(self, inputs, config, timeout_s, best_us=None):
        outcome = self.outcome(self.kernel.version, inputs.shape["n"], config)
        if isinstance(outcome, Status):
            return Trial(config, outcome, detail="as the test decided", timeout_s=timeout_s)
        return Trial(config, Status.OK, latency_us=outcome, timeout_s=timeout_s)

    def race(self, inputs, configs, timeout_s, peers, thorough=False):
        return Race({config: Timing(self.trial(inputs, config, timeout_s).latency_us) for config in configs})

    def call_signature(self, inputs):
        arguments = self.kernel.inputs("cpu", **inputs.shape)
        return None if self.kernel.key else self.kernel.call_signature(arguments, {})

    def release(self, inputs):
        pass

    def interrupt(self):
        pass
