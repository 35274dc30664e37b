"""Every private name of torch that this package uses, and every reading of torch's error messages.

When a new torch breaks something, look here first. Most names are plain aliases, so they cost nothing to call.
Importing this module imports torch, but not its compiler. A name that only the profiler and the planner need is looked
up with `_optional`: a torch without it still searches, and fails only where the name is used.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import attrgetter, methodcaller
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd
from torch.utils import _device, _python_dispatch, _pytree
from typing_extensions import Self

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split('.')[:2])
"""Such as `(2, 6)`. A nightly build counts as the release that it leads to."""

MISSING: list[str] = []
"""The optional names that this torch lacks, though its version should have them."""


class _Missing:
    """Stands for a name that this torch lacks. It can be a key in a table, but not be called."""

    def __init__(self, path: str) -> None:
        self._path = path

    @property
    def default(self) -> Self:
        """An operator's default overload is missing with it."""
        return self

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(f'This needs {self._path}, which torch {torch.__version__} does not have.')


def _optional(path: str, *older_paths: str, since: tuple[int, int] = (0, 0)) -> Any:
    """What `module:attribute` names, or a `_Missing`. Before torch `since`, that is to be expected."""
    for candidate in (path, *older_paths):
        with suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(candidate)
    name = path.replace(':', '.')
    if since <= TORCH_VERSION:
        MISSING.append(name)
    return _Missing(name)


_Guard = Callable[..., AbstractContextManager[object]]

# ---- Nested arguments ----
# Torch's own walk over tuples, lists and dicts, which also knows the containers that libraries register with it.

TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only

# ---- Tensors ----

# Counts writes in place, so it tells whether a call changed its input.
version_of: Callable[[Tensor], int] = attrgetter('_version')
# The tensor that a view was cut from, which owns the memory; `None` for any other.
base_of: Callable[[Tensor], Tensor | None] = attrgetter('_base')
# A view cannot be swapped, cached as a weight or added to in place of its base.
is_view: Callable[[Tensor], bool] = methodcaller('_is_view')
# Identifies a storage. `data_ptr` cannot: it is 0 for all meta storages.
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter('_cdata')
# `(cls, tensor, requires_grad=False)`: a leaf of that class on the same memory, without running its constructor.
make_subclass: Callable[..., Any] = Tensor._make_subclass
# Whether two tensors share a storage, on any device.
is_alias_of: Callable[[Tensor, Tensor], bool] = _optional('torch:_C._is_alias_of')
# Exchanges two tensors' contents. `torch.utils.swap_tensors` refuses those that are weakly referred to.
swap_tensor_contents: Callable[[Tensor, Tensor], None] = _optional('torch:_C._swap_tensor_impl')
# The layout that kernels infer from strides, which has no public query.
suggest_memory_format: Callable[[Tensor], torch.memory_format] = _optional('torch._prims_common:suggest_memory_format')
# Whether the elements fill their memory, in any order, as autograd asks before it reuses a gradient.
is_dense: Callable[[Tensor], bool] = _optional(
    'torch._prims_common:is_non_overlapping_and_dense_or_false', 'torch._prims_common:is_non_overlapping_and_dense'
)

# Pickled tensors still hold the deprecated typed storages, whose public ways in and out warn.
untyped_storage_of: Callable[[torch.TypedStorage], torch.UntypedStorage] = attrgetter('_untyped_storage')


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """The reverse of `untyped_storage_of`."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


# The names under which `__torch_function__` sees these properties read.
BASE_PROPERTY = '_base'
GRAD_PROPERTIES = ('grad', '_grad')

# ---- Modules ----

# A module's own tables. Unlike `named_children()` and the like, they keep repeats and `None`, and can be written to.
children_of: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter('_modules')
parameters_of: Callable[[nn.Module], dict[str, nn.Parameter | None]] = attrgetter('_parameters')
buffers_of: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter('_buffers')

# Their keys in `vars(module)`, for code that copies a module's fields or tells the user's from torch's.
CHILDREN_TABLE = '_modules'
MODULE_TABLES = (CHILDREN_TABLE, '_parameters', '_buffers')
NON_PERSISTENT_BUFFERS = '_non_persistent_buffers_set'
# The keys of the hooks that run around a call. Nothing public says whether a module has any.
HOOK_TABLES = ('_forward_pre_hooks', '_forward_hooks', '_backward_pre_hooks', '_backward_hooks')
# The last part of the key under which `state_dict()` holds `get_extra_state()`.
EXTRA_STATE_KEY = '_extra_state'

# A module's call with its hooks, which `__call__` runs unless `vars(module)` has a `CALL_OVERRIDE`.
plain_call_of: Callable[[nn.Module], Callable[..., Any]] = attrgetter('_call_impl')
# `Module.compile()` sets this field. So can we, to wrap one module's calls without adding a hook.
CALL_OVERRIDE = '_compiled_call_impl'
# The child in which the wrapper from `torch.compile(module)` keeps the module.
COMPILED_CHILD = '_orig_mod'
# The same for every wrapper that can stand anywhere in a network: also activation checkpointing's and FSDP's.
WRAPPED_CHILDREN = frozenset({COMPILED_CHILD, '_checkpoint_wrapped_module', '_fsdp_wrapped_module'})
# An assertion that `torch.fx` records in the graph.
traceable_assert = torch._assert
# The method with which `DataParallel` copies a module to each GPU.
REPLICATE_METHOD = '_replicate_for_data_parallel'

# The only bases that cover each family of layers in all its dimensions, lazy ones included.
NormBase = _NormBase
ConvBase = _ConvNd
ConvTransposeBase = _ConvTransposeNd

# The functions of `nn.init` behind `ones_`, `zeros_` and `constant_`. They take the tensor first, and return it.
INIT_FILLS = ('_no_grad_fill_', '_no_grad_zero_')
# The function of `torch.nn.modules.transformer` that reads a mask's values, which a meta tensor lacks.
CAUSAL_MASK_DETECTOR = '_detect_is_causal_mask'
# The functions, imported by each module of `torch.optim`, that list the devices with its faster kernels.
OPTIMIZER_DEVICE_LISTS = (
    '_get_foreach_kernels_supported_devices',
    '_get_fused_kernels_supported_devices',
    '_get_capturable_supported_devices',
)

# The prefixes of the modules that have those functions: the optimizers', and the one that clipping asks.
FOREACH_USERS = ('torch.optim.', 'torch.utils._foreach_utils')

# ---- Modes: watching calls, and hiding from those who watch ----

# Sees each operator below autograd. It is documented, but has no public home.
TorchDispatchMode = _python_dispatch.TorchDispatchMode


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that torch does not shield from its compiler. The shield imports it, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Turns off `__torch_function__` of modes and subclasses, so that our own bookkeeping is not seen.
no_torch_function: _Guard = torch._C.DisableTorchFunction
# The same for subclasses only, so that one can call the plain operation.
no_subclass_torch_function: _Guard = torch._C.DisableTorchFunctionSubclass
# Turns off `__torch_dispatch__` with one flag, which is quick.
no_torch_dispatch: _Guard = _optional('torch:_C._DisableTorchDispatch')
# Takes the dispatch modes off their stack, so that others can be entered meanwhile.
without_dispatch_modes: _Guard = _optional('torch.utils._python_dispatch:_disable_current_modes')


@contextmanager
def without_function_modes() -> Iterator[None]:
    """Take the function modes off their stack, so that others can be entered meanwhile."""
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


# The factories that `with torch.device(...)` redirects. Torch builds the set on the first call, and keeps it.
device_constructors: Callable[[], set[Callable[..., Any]]] = _device._device_constructors
# What a function mode sees when torch's own code asserts something of a tensor's values.
is_all_true: Callable[[Tensor], Tensor] = _optional('torch:_is_all_true')
# Before 2.7 a distribution checks its arguments with a plain `all()` instead, unless this is patched in.
UNCHECKED_DISTRIBUTIONS = (
    [(torch.distributions.Distribution, '_validate_args', False)] if TORCH_VERSION < (2, 7) else []
)
# The name of the function that a function mode sees when `no_grad` and its like begin or end.
SET_GRAD_ENABLED = '_set_grad_enabled'
switch_grad_mode = torch._C._set_grad_enabled

# ---- Autograd ----

# Backward without `Tensor.backward`, inside which function modes would be off while checkpointed code reruns.
run_backward: Callable[..., object] = _optional('torch.autograd.graph:_engine_run_backward')
# The node that backward is running, and the numbers of nodes: they tie a backward operator to its module.
current_autograd_node: Callable[[], torch.autograd.graph.Node | None] = _optional('torch:_C._current_autograd_node')
sequence_number_of: Callable[[torch.autograd.graph.Node], int] = methodcaller('_sequence_nr')
next_sequence_number: Callable[[], int] = _optional('torch.autograd:_get_sequence_nr')
# Forward-mode gradients are off exactly inside `Function.apply`, which is the only sign of being in one.
is_forward_grad_enabled: Callable[[], bool] = _optional('torch:_C._is_fwd_grad_enabled')
set_forward_grad_enabled: _Guard = _optional('torch.autograd.forward_ad:_set_fwd_grad_enabled')


class _OpenHooks(threading.local):
    def __init__(self) -> None:
        self.blocks: list[torch.autograd.graph.saved_tensors_hooks] = []


@functools.cache
def _watch_saved_tensors_hooks() -> _OpenHooks:
    """Keep a list of the blocks that each thread opens from now on, since torch before 2.8 does not show its own."""
    hooks: Any = torch.autograd.graph.saved_tensors_hooks
    push = hooks.__enter__
    pop = hooks.__exit__
    opened = _OpenHooks()

    def enter(self: Any) -> None:
        push(self)
        opened.blocks.append(self)

    def leave(self: Any, *error: object) -> None:
        pop(self, *error)
        if opened.blocks:  # or else the block was opened before we watched
            opened.blocks.pop()

    hooks.__enter__ = enter
    hooks.__exit__ = leave
    return opened


def current_saved_tensors_hooks() -> object:
    """The innermost hooks of `saved_tensors_hooks`, or `None`. They change where the user's own checkpoint begins."""
    if TORCH_VERSION < (2, 8):
        blocks = _watch_saved_tensors_hooks().blocks
        return (blocks[-1].pack_hook, blocks[-1].unpack_hook) if blocks else None
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


# ---- The dispatcher ----

# An operator's arguments, with those that it writes to, and the name of its overload.
schema_of: Callable[[Any], torch.FunctionSchema] = attrgetter('_schema')
overload_name_of: Callable[[Any], str] = attrgetter('_overloadname')
# `(name)` and `(name, key)`: they tell whether an operator is only made of others.
has_kernel: Callable[[str], bool] = _optional('torch:_C._dispatch_has_kernel')
has_kernel_for_key: Callable[[str, str], bool] = _optional('torch:_C._dispatch_has_kernel_for_dispatch_key')
# A key by its name, and `(key)` and `(key, excluded)` to switch it for one thread: how meta tensors get CUDA's kernels.
parse_dispatch_key: Callable[[str], torch.DispatchKey] = _optional('torch:_C._parse_dispatch_key')
include_dispatch_key: _Guard = _optional('torch:_C._IncludeDispatchKeyGuard')
set_dispatch_key_excluded: _Guard = _optional('torch:_C._SetExcludeDispatchKeyGuard')


def _operator(name: str, since: tuple[int, int] = (0, 0)) -> Any:
    return _optional(f'torch:ops.aten.{name}', since=since)


class PrivateOps:
    """The operators of `aten` that public functions turn into, and for which the profiler has a rule."""

    to_copy = _operator('_to_copy')  # `Tensor.to`
    item = _operator('_local_scalar_dense')
    unsafe_view = _operator('_unsafe_view')  # a view whose schema does not say so
    pack_padded_sequence = _operator('_pack_padded_sequence')
    softmax = _operator('_softmax')
    softmax_backward = _operator('_softmax_backward_data')
    log_softmax = _operator('_log_softmax')
    log_softmax_backward = _operator('_log_softmax_backward_data')
    safe_softmax = _operator('_safe_softmax')  # in attention without a fused kernel
    flash_attention = _operator('_scaled_dot_product_flash_attention')
    flash_attention_backward = _operator('_scaled_dot_product_flash_attention_backward')
    efficient_attention = _operator('_scaled_dot_product_efficient_attention')
    efficient_attention_backward = _operator('_scaled_dot_product_efficient_attention_backward')
    cudnn_attention = _operator('_scaled_dot_product_cudnn_attention')
    cudnn_attention_backward = _operator('_scaled_dot_product_cudnn_attention_backward')
    grouped_mm = _operator('_grouped_mm', since=(2, 8))
    int_mm = _operator('_int_mm')
    addmm_activation = _operator('_addmm_activation')
    euclidean_dist = _operator('_euclidean_dist')  # `torch.cdist` as a matrix product
    trilinear = _operator('_trilinear')  # `nn.Bilinear`
    weight_norm_backward = _operator('_weight_norm_interface_backward')
    ctc_loss = _operator('_ctc_loss')
    ctc_loss_backward = _operator('_ctc_loss_backward')
    standard_gamma_grad = _operator('_standard_gamma_grad')
    dirichlet_grad = _operator('_dirichlet_grad')
    fake_quantize = _operator('_fake_quantize_per_tensor_affine_cachemask_tensor_qparams')


# Operators as the profiler's log names them: a cast or transfer, cuDNN's recurrent layers, and optimizers' kernels.
TO_COPY_NAME = 'aten._to_copy'
CUDNN_RNN_NAME = 'aten._cudnn_rnn'
CUDNN_RNN_BACKWARD_NAME = 'aten._cudnn_rnn_backward'
MULTI_TENSOR_PREFIXES = ('aten._foreach_', 'aten._fused_')

# ---- The compiler, fx and CUDA ----

# A decorator like `torch.compiler.disable`, which imports the compiler at the first call and not at once.
never_compiled = torch._disable_dynamo
# `(value, module, path)`: sets a dotted attribute of a `GraphModule`, and makes the modules on the way.
assign_attribute: Callable[[object, nn.Module, str], None] = _optional('torch.fx.graph_module:_assign_attr')


def is_compiler_imported() -> bool:
    """Until it is, nothing can have been compiled, and we can save the seconds that importing it takes."""
    return 'torch._dynamo' in sys.modules


def _is_exporting() -> bool:
    """`torch.compiler.is_exporting` for torch 2.6. A strict export runs under the compiler; others set a flag."""
    compiler = sys.modules.get('torch._dynamo.symbolic_convert')
    translator = getattr(compiler.tls, 'current_tx', None) if compiler else None
    return torch.compiler._is_compiling_flag if translator is None else translator.export


vars(_is_exporting)['_dynamo_marked_constant'] = True  # `assume_constant_result`, without importing the compiler
is_exporting: Callable[[], bool] = getattr(torch.compiler, 'is_exporting', _is_exporting)


def import_compiler() -> None:
    """Have the compiler build its tables of torch's functions now, before any of those is patched."""
    import torch._dynamo  # noqa: F401


def compiler_decoration(function: FunctionType) -> tuple[Callable[[], Any], object] | None:
    """For what `torch.compile` or `torch.compiler.disable` returned: a maker of that decorator, and what it was given.

    Both can be pickled, which the function cannot.
    """
    if function.__globals__.get('__name__') != 'torch._dynamo.eval_frame':
        return None
    decorator = inspect.getclosurevars(function).nonlocals.get('self')
    decorated = vars(function).get('_torchdynamo_orig_callable')
    if decorator is None or decorated is None:
        return None
    cls, arguments, *state = decorator.__reduce__()
    keywords = dict(*state)  # torch's own unpickling drops them
    if getattr(decorator, 'fullgraph', False):
        keywords['fullgraph'] = True
    return functools.partial(cls, *arguments, **keywords), decorated


def operator_path(value: object) -> str | None:
    """For an operator or one of its overloads: where `pkgutil.resolve_name` finds it."""
    return f'torch:ops.{value}' if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket) else None


def _tf32_flags() -> dict[str, Callable[[], bool]]:
    """Torch 2.9 brought new settings, and refuses to read the old ones once a program has used the new."""
    if hasattr(torch._C, '_get_fp32_precision_getter'):
        precision = torch._C._get_fp32_precision_getter
        return {
            'cublas': lambda: precision('cuda', 'matmul') == 'tf32',
            'cudnn': lambda: precision('cuda', 'conv') == 'tf32',
        }
    return {'cublas': torch._C._get_cublas_allow_tf32, 'cudnn': torch._C._get_cudnn_allow_tf32}


_TF32_FLAGS = _tf32_flags()


def allows_tf32(library: str) -> bool:
    """Whether torch's settings let 'cublas' or 'cudnn' round float32 operands to TF32."""
    return _TF32_FLAGS[library]()


def clear_cublas_workspaces() -> None:
    """Free the workspaces that cuBLAS keeps, which `empty_cache` leaves. Only builds with CUDA can."""
    torch._C._cuda_clearCublasWorkspaces()


def enable_autocast(region: torch.autocast, enabled: bool) -> None:
    """Switch a region that has been constructed, whose constructor would refuse to without a GPU."""
    region._enabled = enabled


# ---- Following a whole run ----

# The method through which `to`, `cuda` and `half` convert a module's tensors.
CONVERT_METHOD = '_apply'
# What that method asks before it keeps a parameter and replaces only its data.
can_share_tensor_object: Callable[[Tensor, Tensor], bool] = _optional('torch:_has_compatible_shallow_copy_type')
# The name in `torch.autograd` of `run_backward`, which both `backward` and `grad` call.
RUN_BACKWARD = '_engine_run_backward'
# The function of `torch.serialization` that opens the file for `torch.save`, without Python's `open`.
ZIP_WRITER = '_open_zipfile_writer'
# The kernels of `GradScaler`, which would find out from the gradients whether to skip an update.
SCALER_OPERATORS = ('aten._amp_foreach_non_finite_check_and_unscale_', 'aten._amp_update_scale_')


def set_default_device(device: torch.device | str | None) -> None:
    """`torch.set_default_device`. In torch 2.6, `None` leaves behind an entry on which `get_default_device` fails."""
    torch.set_default_device(device)
    if device is None:
        vars(torch._GLOBAL_DEVICE_CONTEXT).pop('device_context', None)


def default_device() -> torch.device | None:
    """What `with torch.device(...)` or `set_default_device` chose. The public query would make a tensor there."""
    return _device.CURRENT_DEVICE


# ---- The wording of errors ----
# Torch raises a plain `RuntimeError` for most things, so only the message tells them apart.

_OUT_OF_MEMORY = ('outofmemory', 'out of memory', "can't allocate memory", 'alloc_failed', 'allocation_failed')
_BROKEN_CONTEXT = ('cuda error', 'device-side assert', 'nccl error', 'execution_failed', 'illegal memory access')
_NO_META_KERNEL = ('no fake impl', 'meta kernel', "'meta' backend", 'meta tensor', 'data-independent', 'register_fake')
_ON_META = ('meta device', 'meta tensor', 'device meta', "'meta' backend", 'autocastipu')
_NO_CUDA = ('nvidia driver', 'compiled with cuda', 'type torch.cuda.', 'no cuda gpus')


def _says(error: BaseException, phrases: Sequence[str]) -> bool:
    message = str(error).lower()
    return any(phrase in message for phrase in phrases)


def _torch_says(error: BaseException, phrases: Sequence[str]) -> bool:
    """Whether an error of a kind that torch raises has one of `phrases` in its class's name or its message."""
    name = type(error).__name__
    from_child = name == 'ProcessRaisedException'  # `torch.multiprocessing.spawn` quotes the child's traceback
    if not from_child and not isinstance(error, RuntimeError):
        return False
    return _says(error, phrases) or any(phrase in name.lower() for phrase in phrases)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the GPU or the host ran out of memory, here or in a process that torch spawned."""
    return isinstance(error, MemoryError) or _torch_says(error, _OUT_OF_MEMORY)


def breaks_cuda_context(error: BaseException) -> bool:
    """Whether CUDA stays unusable in this process after `error`."""
    return _torch_says(error, _BROKEN_CONTEXT)


def is_failed_write(error: BaseException) -> bool:
    """Whether `torch.save` could not write to its open file, as on a full disk. It gives no `errno`."""
    return _torch_says(error, ('file write failed',))


def lacks_meta_kernel(error: BaseException) -> bool:
    """Whether an operator failed because it has no meta kernel, or one that needs data."""
    return isinstance(error, NotImplementedError) or _says(error, _NO_META_KERNEL)


def is_unimplemented_on_meta(error: BaseException) -> bool:
    """Whether the dispatcher itself found no kernel for the meta device."""
    return isinstance(error, NotImplementedError) and 'Meta' in str(error)


LOADED_INTO_META = '.*copying from a non-meta parameter in the checkpoint to a meta parameter'
"""The warning of `load_state_dict` for a weight on the meta device."""


def mentions_meta(error: BaseException) -> bool:
    """Whether an error of any kind may be about the meta device."""
    return _says(error, ('meta',))


def needs_values(error: BaseException) -> bool:
    """Whether a call cannot run without data, as opposed to being wrong."""
    return isinstance(error, NotImplementedError) or _says(error, ('meta', 'data-dependent'))


def needs_real_device(error: BaseException) -> bool:
    """Whether `error` is only about the GPU being absent, or the meta device standing in for it."""
    return _says(error, _ON_META + _NO_CUDA)


def is_shape_error(error: BaseException) -> bool:
    """Whether an error of torch's is about sizes that do not fit. It has no class for these."""
    words = ('shape', 'size', 'dim', 'channel', 'broadcast', 'divisible')
    is_refusal = isinstance(error, RuntimeError | ValueError | IndexError | AssertionError)
    return is_refusal and any(word in str(error).lower() for word in words)


def needs_larger_batch(error: BaseException) -> bool:
    """Whether batch normalization refused a batch of one."""
    return _says(error, ('more than 1 value per channel',))


def without_capture_checks() -> list[tuple[object, str, object]]:
    """Patches that keep an optimizer's step from asking whether a CUDA graph is being captured.

    Asking starts CUDA, which takes a context on a GPU that works, and raises on one that does not.
    """
    names = ('_accelerator_graph_capture_health_check', '_cuda_graph_capture_health_check')  # the newer name first
    optimizer = torch.optim.Optimizer
    return [(optimizer, name, lambda self: None) for name in names if hasattr(optimizer, name)]


_GPU_FAULTS = ('cuda error', 'cuda unknown error', 'cuda driver', 'no cuda gpus', 'ecc error', 'no kernel image')
_LIBRARY_FAULTS = ('cublas_status_', 'cudnn_status_', 'nccl error', 'triton error [cuda]')


def may_be_gpus_fault(error: str) -> bool:
    """Whether the text of an error is one that a broken card gives. An assertion in a kernel is the program's own."""
    text = error.lower()
    return 'assert triggered' not in text and any(phrase in text for phrase in _GPU_FAULTS + _LIBRARY_FAULTS)


def script_as(operator: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Have TorchScript compile calls of `function` to `operator`. It goes by the id, so `function` must live on."""
    torch.jit._builtins._register_builtin(function, operator)
    return function


parse_to_arguments = torch._C._nn._parse_to
"""With which `Module.to` reads its arguments."""
