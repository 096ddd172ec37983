# SPDX-License-Identifier: MIT
"""Every private name of PyTorch that we use, grouped by the feature that needs it.

Any release may drop one. So no name is imported, and a feature asks `usable()` before it
starts, while PyTorch can still do the job unchanged.
"""

import pkgutil
import warnings
from typing import Any

import torch


class Feature:
    """Gives each of `names`, which are written `module:attribute`, as an attribute of its own.

    `otherwise` says what happens if one is missing, here or in a feature that this one `needs`.
    """

    def __init__(self, otherwise: str, *needs: "Feature", **names: str) -> None:
        self._otherwise, self._needs, self._names = otherwise, needs, names
        self._usable: bool | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in self._names:
            raise AttributeError(name)
        try:
            found = pkgutil.resolve_name(self._names[name])
        except (AttributeError, ImportError):
            path = self._names[name].replace(":", ".")
            raise RuntimeError(f"PyTorch {torch.__version__} has no {path}") from None
        setattr(self, name, found)
        return found

    def require(self) -> None:
        """Raises RuntimeError if a name is missing. For calls that PyTorch cannot take over."""
        for feature in self._needs:
            feature.require()
        for name in self._names:
            getattr(self, name)

    def usable(self) -> bool:
        """Whether every name is there. If not, it warns once."""
        if self._usable is None:
            try:
                self.require()
                self._usable = True
            except RuntimeError as error:
                self.turn_off(error)
        return bool(self._usable)

    def turn_off(self, cause: object) -> None:
        self._usable = False
        warnings.warn(f"{self._otherwise}: {cause}", stacklevel=3)


EMPTY = Feature(
    "pinned.torch cannot make tensors",
    DisableTorchFunction="torch._C:DisableTorchFunction",
    empty="torch._C:_VariableFunctions.empty",
)

COMPILER = Feature(
    "pinned.torch cannot be called inside torch.compile",
    strategy_set="torch._C._dynamo.eval_frame:set_code_exec_strategy",
    Strategy="torch._C._dynamo.eval_frame:_FrameExecStrategy",
    skip="torch._C._dynamo.eval_frame:_FrameAction.SKIP",
)
# The attribute of a function that keeps it from being inlined into a compiled one.
COMPILER_DISABLED = "_torchdynamo_disable"

SAFETENSORS = Feature("pinned.torch leaves safetensors unchanged", EMPTY, COMPILER)

CUDA_SHARING = Feature(
    "PyTorch keeps its own CUDA allocator", share="torch:UntypedStorage._share_cuda_"
)

COPIES = Feature("pinned.torch leaves copies to PyTorch")
# The C++ symbol at::native::copy_stub, which holds the last step of copy_() for each device.
COPY_KERNELS = "_ZN2at6native9copy_stubE"

LOADER = Feature(
    "pinned.torch leaves the DataLoader to PyTorch",
    EMPTY,
    COMPILER,
    BaseIterator="torch.utils.data.dataloader:_BaseDataLoaderIter",
    WorkersIterator="torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
    reset="torch.utils.data.dataloader:_BaseDataLoaderIter._reset",
    collate_fn_map="torch.utils.data._utils.collate:default_collate_fn_map",
    collate_tensors="torch.utils.data._utils.collate:collate_tensor_fn",
    collate_arrays="torch.utils.data._utils.collate:collate_numpy_array_fn",
    new_shared_storage="torch:UntypedStorage._new_shared",
)
# Attributes of a DataLoader's iterator. They can be checked only once there is one.
ITERATOR_COLLATE_FN, ITERATOR_PINS = "_collate_fn", "_pin_memory"
# The iterator of torchdata's StatefulDataLoader, whose workers send batches on as PyTorch's do.
STATEFUL_ITERATOR = "_StatefulMultiProcessingDataLoaderIter"

ARCHIVE = Feature(
    "pinned.torch leaves torch.save and torch.load to PyTorch",
    EMPTY,
    COMPILER,
    writer_open="torch.serialization:_open_zipfile_writer",
    reader_open="torch.serialization:_open_zipfile_reader",
    storage_alignment="torch.serialization:_get_storage_alignment",
    registry="torch.serialization:_package_registry",
    thread_state="torch.serialization:_serialization_tls",
)
# The first two again, as the globals that torch.save and torch.load look up.
ARCHIVE_WRITER, ARCHIVE_READER = "_open_zipfile_writer", "_open_zipfile_reader"
# Local variables of the functions that call the zip writer and the zip reader.
SAVED_STORAGES, SAVED_LOCATION = "serialized_storages", "location"

DCP_FILES = Feature("pinned.torch leaves some of torch.distributed.checkpoint's files to PyTorch")
# The files that it gives to torch.save and torch.load. They can be checked only once there is one.
DCP_WRITING_FILE = "torch.distributed.checkpoint.filesystem.NoCloseWriter"
DCP_READING_FILE = "torch.distributed.checkpoint.utils._ReaderView"

DCP = Feature(
    "pinned.torch.dcp cannot be used",
    EMPTY,
    StorageInfo="torch.distributed.checkpoint.filesystem:_StorageInfo",
    local_tensor="torch.distributed.tensor:DTensor._local_tensor.__get__",
    spec="torch.distributed.tensor:DTensor._spec.__get__",
)

FILLING = Feature("pinned.torch.load_into leaves modules to load_state_dict")
# Attributes of a Module: its hooks around load_state_dict, and the method that loads its own part.
MODULE_LOAD_HOOKS = "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
MODULE_LOAD_PART = "_load_from_state_dict"
