"""Torch's functions still have the variables and attributes that reports read from their frames."""

import inspect
from pkgutil import resolve_name
from types import CodeType

import pytest

NAMES_READ = {
    "torch.autograd.graph:_engine_run_backward": {"t_outputs", "args"},
    "torch.utils.checkpoint:_checkpoint_hook.__init__": {"frame", "recompute_fn"},
    "torch.utils.checkpoint:_checkpoint_without_reentrant_generator": {"fn"},
    "torch._dynamo.eval_frame:OptimizedModule.__init__": {"_orig_mod"},
    "torch._dynamo.utils:run_node": {"node", "args"},
    "torch.fx.graph_module:_EvalCacheLoader._get_key": {"<eval_with_key>."},
    "torch.utils.data._utils.collate:collate": {"batch"},
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch": {"possibly_batched_index"},
    "torch.utils.data.dataloader:_BaseDataLoaderIter.__init__": {
        "_index_sampler",
        "_num_yielded",
        "_dataset",
    },
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._next_data": {"_rcvd_idx", "_in_order"},
    "torch.nn:Module._wrapped_call_impl": {"_call_impl"},
    "torch.nn:Module._call_impl": {"args", "kwargs", "inner", "bw_hook", "result"},
    "torch.nn:Module.load_state_dict": {"state_dict"},
    "torch.nn:Module.__getattr__": {"name"},
    "torch.optim.adam:Adam._init_group": {"group", "p"},
    "torch.optim.adam:_single_tensor_adam": {"param"},
}


def names_in(code):
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    strings = (each for each in code.co_consts if isinstance(each, str))
    return {*code.co_varnames, *code.co_cellvars, *code.co_names, *strings}.union(*inner)


@pytest.mark.parametrize("path", NAMES_READ)
def test_the_function_has_the_names_that_are_read(path):
    assert NAMES_READ[path] <= names_in(inspect.unwrap(resolve_name(path)).__code__)
