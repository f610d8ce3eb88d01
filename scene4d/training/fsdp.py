"""`trainer.strategy=fsdp`: weights, gradients and optimizer state sharded over the ranks with PyTorch's FSDP2."""

import copy
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from scene4d.f4d.backbone.aggregator import Block
from scene4d.f4d.backbone.encoder import EncoderBlock
from scene4d.f4d.heads.poses import PoseRegressor
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.module import Foundation4DModule

# Each of these is all-gathered only while it runs; all other parameters stay gathered throughout a step.
_FSDP_UNIT_TYPES = (EncoderBlock, Block, PoseRegressor)


class ShardedStrategy(ModelParallelStrategy):
    """Data-parallel FSDP2 whose checkpoints are single files of full tensors, like those of any other strategy."""

    def __init__(self, world_size: int) -> None:
        super().__init__(data_parallel_size=world_size, tensor_parallel_size=1, save_distributed_checkpoint=False)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return gather_full_state(self._get_module().state_dict(), keep=self.is_global_zero)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return gather_full_state(optimizer.state_dict(), keep=self.is_global_zero)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(Path(checkpoint_path))

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        module = self._get_module()
        local_state = module.state_dict()
        stored_state = checkpoint["state_dict"]
        module.load_state_dict({name: shard_like(tensor, local_state[name]) for name, tensor in stored_state.items()})

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        optimizer = self.optimizers[0]
        stored = checkpoint["optimizer_states"][0]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        local_state = {}
        for index, state in stored["state"].items():
            local_state[index] = {
                name: value if name == "step" else shard_like(value, parameters[index]) for name, value in state.items()
            }
        optimizer.load_state_dict(stored | {"state": local_state})

    def _get_module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module


class ShardedModule(Foundation4DModule):
    """Trains a sharded copy of `model`, and copies the weights back before each validation and at the end.

    Validation runs the unsharded model, since ranks score unequal numbers of windows and so cannot all-gather.
    """

    def __init__(self, model: Foundation4D, *arguments: Any, **keywords: Any) -> None:
        super().__init__(copy.deepcopy(model), *arguments, **keywords)
        self._full_models = (model,)  # a tuple keeps it out of this module's parameters
        runtime = model.runtime
        if runtime.compile == "auto":  # sharding is for saving memory, and compiled blocks need more
            self.model.set_runtime(runtime.attention, runtime.recompute, compile=False, cuda_graph=runtime.cuda_graph)

    def configure_model(self) -> None:
        for parameter in self.parameters():  # FSDP accepts neither scalars nor channels-last weights
            parameter.data = torch.atleast_1d(parameter.data).clone(memory_format=torch.contiguous_format)
        mesh = self.trainer.strategy.device_mesh["data_parallel"]  # type: ignore[attr-defined]
        units = [module for module in self.modules() if isinstance(module, _FSDP_UNIT_TYPES)]
        for unit in [*units, self]:
            fully_shard(unit, mesh=mesh)
        register_fsdp_forward_method(self, "training_step")

    def get_evaluation_model(self) -> Foundation4D:
        return self._full_models[0]

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._update_full_model()
        self.get_evaluation_model().to(self.device).eval()

    def on_validation_end(self) -> None:
        with torch.inference_mode(False):
            self.get_evaluation_model().cpu()

    def on_train_end(self) -> None:
        super().on_train_end()
        self._update_full_model()

    def _update_full_model(self) -> None:
        self.get_evaluation_model().load_state_dict(gather_full_state(self.model.state_dict()))


def gather_full_state(value: Any, keep: bool = True) -> Any:
    """Replace each `DTensor` in nested dicts by its full tensor on the CPU, or by None without `keep`.

    Every rank must call it.
    """
    if isinstance(value, dict):
        return {key: gather_full_state(item, keep) for key, item in value.items()}
    if not isinstance(value, DTensor):
        return value
    full_tensor = value.full_tensor()
    return full_tensor.cpu() if keep else None


def shard_like(full_tensor: Tensor, reference: Tensor) -> Tensor:
    """Return this rank's shard of `full_tensor` if `reference` is sharded, and otherwise `full_tensor`."""
    if not isinstance(reference, DTensor):
        return full_tensor
    return distribute_tensor(full_tensor.contiguous(), reference.device_mesh, reference.placements, src_data_rank=None)
