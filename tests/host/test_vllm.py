"""The manual's recipe, in vLLM's own compiler and pass manager. It needs vLLM, and no GPU."""

import pickle

import pytest
import torch
import torch.nn.functional as F

from tests import recipes
from tests.host.stand_in import ints


def test_every_recipe_has_a_test():
    assert recipes.BLOCKS.keys() == {*recipes.CASES, "vLLM"}


def test_vllm_runs_our_pass_and_serves_every_size(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    vllm = pytest.importorskip("vllm.config")
    from vllm.compilation.decorators import support_torch_compile
    from vllm.forward_context import set_forward_context

    # That pass names operators which vLLM loads only beside a GPU.
    last_pass = "vllm.compilation.passes.utility.fix_functionalization.FixFunctionalizationPass"
    monkeypatch.setattr(f"{last_pass}.__call__", lambda *_: None)
    up, down = ints(64, 32), ints(16, 32)

    @support_torch_compile
    class Model(torch.nn.Module):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__()
            self.up, self.down = (torch.nn.Parameter(x, False) for x in (up, down))

        def forward(self, x: torch.Tensor):
            gate, value = F.linear(x, self.up).chunk(2, -1)
            return F.linear(gate.relu() * value, self.down)

    own = pickle.loads(pickle.dumps(recipes.run("vLLM")["config"]))  # as its workers get it
    own.mode, own.backend, own.compile_sizes = vllm.CompilationMode.VLLM_COMPILE, "inductor", []
    config = vllm.VllmConfig(compilation_config=own, device_config=vllm.DeviceConfig("cpu"))
    with vllm.set_current_vllm_config(config), set_forward_context({}, config):
        model = Model(vllm_config=config)
        for m in (24, 3, 300):
            x = ints(m, 32)
            torch.testing.assert_close(model(x), model.forward(x), rtol=0, atol=0)
    assert [len(each.graph.products) for each in gpu.problems] == [2, 1] * 3
