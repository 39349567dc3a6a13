"""Every private API of torch that qbench relies on. A new torch that breaks one shows up here."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _module
from torch.utils import _pytree

pytree = _pytree
is_autocast_enabled = torch._C._is_any_autocast_enabled
is_transformed = torch._C._are_functorch_transforms_active  # by vmap, or another of torch.func
MODE_PROBES = (_len_torch_dispatch_stack, _is_torch_function_mode_enabled, _is_tracing)  # as `has_modes`
no_torch_function: Any = torch._C._disabled_torch_function_impl

_FORWARD_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def offset_in_checkpoint(tensor: Any) -> int:
    """Where in its file the storage of a tensor starts, which `torch.load` has put on the meta device."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", -1)


def is_traced(x: Any) -> bool:
    """Whether something records operators, and so has to see ours. Otherwise the dispatcher is skipped."""
    return bool(
        is_dynamo_compiling()
        or (type(x) is not torch.Tensor and isinstance(x, torch.fx.Proxy))
        or _len_torch_dispatch_stack()
        or _is_tracing()
    )


def has_own_storage(x: torch.Tensor) -> bool:
    """Not if it stands in for another tensor, under a tracer or a transform of torch.func."""
    return not is_traced(x) and torch._C._has_storage(x)


def has_modes() -> bool:
    """Whether anything at all may be watching torch's calls."""
    return bool(_len_torch_dispatch_stack() or _is_torch_function_mode_enabled() or _is_tracing())


def is_recording() -> bool:
    """Whether a tracer is making a graph of torch's calls, where other modes only watch them."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return bool(_is_tracing() or get_proxy_mode())


def has_dual_tensors() -> bool:
    return forward_ad._current_level >= 0


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor and its views. One from inference mode has no counter."""
    return 0 if tensor.is_inference() else tensor._version


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """An instance of a subclass, as a tensor in the same memory."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch._C._has_storage(a) and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def tensor_without_memory(kind: Any, like: torch.Tensor) -> Any:
    """An instance of a tensor subclass, which has to define `__torch_dispatch__`."""
    with torch._C.DisableTorchFunction():
        return torch.Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)


def _empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# What torch.compile's code allocates with. It skips the dispatcher, and takes half the time.
empty_strided: Callable[..., torch.Tensor] = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", _empty)


def operator_name(target: Any) -> str | None:
    """A registered operator's name, such as "aten::add". None for anything else."""
    if not isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return None
    packet: Any = getattr(target, "overloadpacket", target)
    return str(packet._qualified_op_name)


def operator_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def has_global_hooks() -> bool:
    return bool(_module._global_forward_hooks or _module._global_forward_pre_hooks)


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def own_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """All that a module holds apart from its plain attributes, as far as its forward can tell."""
    return [
        module._modules,
        module._parameters,
        module._buffers,
        module._forward_pre_hooks,
        module._forward_hooks,
    ]


def bare_copy(module: nn.Module, copy_child: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """With the same attributes and tensors, copies of its children, and no hooks."""
    twin = object.__new__(type(module))
    children = {name: None if child is None else copy_child(child) for name, child in module._modules.items()}
    vars(twin).update(
        vars(module) | {hooks: OrderedDict() for hooks in _FORWARD_HOOKS},
        _modules=children,
        _compiled_call_impl=None,
    )
    return twin


def replace_tensors(copy: nn.Module, replacement: Callable[[str, Any], Any]) -> None:
    """Give a `bare_copy` other parameters and buffers, which may be any objects."""
    for table in ("_parameters", "_buffers"):
        vars(copy)[table] = {name: replacement(name, old) for name, old in vars(copy)[table].items()}


def without_storage(kind: type[Any], shape: Sequence[int], dtype: torch.dtype) -> Any:
    """A CPU tensor of a subclass whose `__torch_dispatch__` supplies the values."""
    return torch.Tensor._make_wrapper_subclass(kind, tuple(shape), dtype=dtype, device=torch.device("cpu"))


def call_without_overrides(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """For a `__torch_function__` to go on, without turning the results into its own class."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def share_hooks(source: nn.Module, target: nn.Module) -> None:
    for hooks in _FORWARD_HOOKS:
        setattr(target, hooks, getattr(source, hooks))


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table, where an absent bias is None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


# The baselines of the benchmarks. Each is looked up when it is used, since a build of torch may lack it.


def set_jit_profiling(enabled: bool) -> bool:
    """Choose TorchScript's executor, and return the previous choice."""
    return bool(torch._C._jit_set_profiling_mode(enabled))


def static_runtime() -> Callable[[Any], Any] | None:
    """What turns a scripted module into one for torch's static runtime."""
    convert = getattr(torch._C, "_jit_to_static_module", None)
    return convert and (lambda scripted: convert(scripted._c))


def int4_functions(device: str) -> tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor]]:
    """The packer and the matmul of torch's own 4-bit weights."""
    if device == "cpu":
        return torch._convert_weight_to_int4pack_for_cpu, torch._weight_int4pack_mm_for_cpu
    return torch._convert_weight_to_int4pack, torch._weight_int4pack_mm


# No scale, zero point or activation function after the product.
_FLOAT_OUTPUT: tuple[Any, ...] = (1.0, 0, torch.float32, "none", [], "")


class OnednnMatmul:
    """int8 weights with a scale for each row, packed for a batch, times uint8 activations, in float32."""

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor, batch: int) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(codes, [batch, codes.shape[1]])
        self._multiply = torch.ops.onednn.qlinear_pointwise.default
        self._rest = (scales, _zero_points(scales), None, *_FLOAT_OUTPUT)

    def __call__(self, operand: torch.Tensor, scale: float, zero_point: int) -> torch.Tensor:
        return self._multiply(operand, scale, zero_point, self._packed, *self._rest)

    @property
    def address(self) -> int:
        return torch.ops.mkldnn.data_ptr(self._packed)

    @staticmethod
    def operand(x: torch.Tensor) -> torch.Tensor:
        """A view of (batch, cols), as a call takes it."""
        return x

    @staticmethod
    def matrix(y: torch.Tensor) -> torch.Tensor:
        """A view of a call's result, as (batch, rows)."""
        return y


class OnednnConvolution(OnednnMatmul):
    """The same product as a 1x1 convolution with channels last, whose pixels are the tokens."""

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor, batch: int) -> None:
        geometry = ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation and groups
        # Of the activations' scale and zero point, the packing asks only whether they have any effect.
        self._packed = torch.ops.onednn.qconv_prepack(
            codes[..., None, None], scales, 0.5, 1, *geometry, [1, codes.shape[1], 1, batch]
        )
        self._multiply = torch.ops.onednn.qconv_pointwise.default
        self._rest = (scales, _zero_points(scales), None, *geometry, *_FLOAT_OUTPUT)

    @staticmethod
    def operand(x: torch.Tensor) -> torch.Tensor:
        return x[None, None].permute(0, 3, 1, 2)

    @staticmethod
    def matrix(y: torch.Tensor) -> torch.Tensor:
        return y[0, :, 0].T


def _zero_points(scales: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(scales, dtype=torch.int64)


def uncompiled(module: Any) -> Any:
    """The module within what `torch.compile` returns, and any other as it is."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)
