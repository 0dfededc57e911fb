"""`torch.export` archives under test."""

from collections.abc import Sequence
from copy import copy, deepcopy

import torch
from torch import fx

from isologit.formats.dtypes import FLOATS, to_torch, torch_dtype
from isologit.formats.mapped import lazy_views
from isologit.parity.native_model import config_settings
from isologit.parity.probe import Scenario
from isologit.parity.reference import Reference
from isologit.parity.subject import Played, Subject, play_on
from isologit.parity.weights import Stored
from isologit.runtime.program_runner import ProgramRunner


class ProgramSubject(Subject):
    has_cache = True

    def __init__(self, runner: ProgramRunner) -> None:
        self.runner, self.provider, self.config = runner, runner.provider, runner.config
        self.precision = self.activations = next(
            name for name, kind in FLOATS.items() if torch_dtype(kind) == runner.dtype
        )

    def play(self, scenarios: Sequence[Scenario]) -> Played:
        return list(play_on(self.runner, scenarios))

    def stored(self, reference: Reference) -> dict[str, Stored]:
        views = lazy_views(self.runner.program.state_dict, release=False)
        return {name.removeprefix("model."): Stored(tensor) for name, tensor in views.items()}

    def settings(self) -> dict[str, object]:
        return config_settings(self.runner.config)

    def twin(self, reference: Reference) -> Subject:
        if self.precision == "fp32":
            return self
        half, exact = self.runner.dtype, reference.checkpoint.with_head()
        twin, runner = copy(self), copy(self.runner)
        twin.runner, runner.step, runner.dtype, runner.mask = runner, None, torch.float32, torch.empty(0)
        runner.module = module = deepcopy(self.runner.module)
        for node in module.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda x: torch.float32 if x is half else x
            )
        module.recompile()
        for name, parameter in module.named_parameters():
            source = exact.get(name.removeprefix("model."))
            values = to_torch(source.whole()) if source and source.shape == parameter.shape else parameter.data
            parameter.data = values.to(parameter.device, torch.float32)
        return twin
