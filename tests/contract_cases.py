"""The numerical contract, through the real Inductor. A subclass names the device."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import cutlass_templates as ct
from tests.drawn.programs import add_one_, distance

#: What may stand between a product and its softmax.
LOGITS = {
    "plain": lambda y: y.float(),
    "scaled": lambda y: (y * 1.1).float(),
    "capped": lambda y: (30 * torch.tanh(y / 30)).float(),
    "clamped": lambda y: (y * 1.1).clamp(-50, 50).float(),
    "cast twice": lambda y: (y.float() * 1.1).to(y.dtype).float(),
}


class RecomputedLoss(torch.autograd.Function):
    """Saves only the log-sum, as memory-saving losses do."""

    @staticmethod
    def forward(ctx, x, w, target):
        logits = (x @ w.T).float()
        total = logits.logsumexp(-1, keepdim=True)
        ctx.save_for_backward(x, w, target, total)
        return (total - logits.gather(1, target[:, None])).sum()

    @staticmethod
    def backward(ctx, gradient):
        x, w, target, total = ctx.saved_tensors
        errors = ((x @ w.T).float() - total).exp() - F.one_hot(target, len(w))
        return None, (errors * gradient).to(x.dtype).T @ x, None


def ours():
    return [entry for entry in ct.report() if entry.kernel]


class Contract:
    device = "cpu"

    @pytest.fixture(autouse=True)
    def _forced(self, setting):
        setting("FORCE", 1)
        torch.manual_seed(0)
        ct.report(clear=True)

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=self.device).to(dtype)

    def confident_head(self, tokens=256, words=512, width=64):
        """The target's logit is near 20."""
        w, target = self.randn(words, width), torch.randint(words, (tokens,), device=self.device)
        w = F.normalize(w.float(), dim=1)
        x = 20 * w[target] + 4 * self.randn(tokens, width)
        return x.bfloat16(), w.bfloat16().requires_grad_(), target

    def check_gradient(self, loss):
        x, w, target = self.confident_head()
        runs = (loss, torch.compile(loss), torch.compile(loss, backend="cutlass"))
        eager, baseline, found = (torch.autograd.grad(run(x, w, target), w)[0] for run in runs)
        assert min(distance(found, baseline), distance(found, eager)) < 0.005
        assert sum(entry.count for entry in ours()) >= 2

    @pytest.mark.parametrize("name", LOGITS)
    def test_recomputed_logits_are_those_of_forward(self, name):
        def loss(x, w, target):
            return F.cross_entropy(LOGITS[name](x @ w.T), target)

        self.check_gradient(lambda *inputs: checkpoint(loss, *inputs, use_reentrant=False))

    @pytest.mark.parametrize("name", ["plain", "scaled"])
    def test_logits_that_a_memory_budget_recomputes(self, name):
        with torch._functorch.config.patch(activation_memory_budget=0.1):
            self.check_gradient(lambda x, w, t: F.cross_entropy(LOGITS[name](x @ w.T), t))

    def test_a_function_that_saves_the_log_sum(self):
        self.check_gradient(lambda *inputs: RecomputedLoss.apply(*inputs))

    @pytest.mark.parametrize("name", LOGITS)
    def test_the_rows_of_a_softmax_in_two_passes_sum_to_one(self, name):
        def softmax(x, again, w):
            total = LOGITS[name](x @ w.T).logsumexp(-1, keepdim=True)
            return (LOGITS[name](again @ w.T) - total).exp()

        x, w, _ = self.confident_head()
        sums = torch.compile(softmax, backend="cutlass")(x, x.clone(), w.detach()).sum(-1)
        assert (sums - 1).abs().max() < 1e-4
        assert ours()

    def test_readers_that_our_call_passes_still_load_its_operand(self):
        def softmax(x, w):
            returned = x.relu() ** 2 * 0.1
            h = x + returned.clamp(max=1.7)
            logits = (h @ w.T).float()
            total = (h.flip(0) @ w.T).flip(0).float().logsumexp(-1, keepdim=True)
            return (logits - total).exp(), returned

        x, w, _ = self.confident_head()
        sums = torch.compile(softmax, backend="cutlass")(x.view(2, 128, -1), w.detach())[0].sum(-1)
        assert (sums - 1).abs().max() < 1e-4
        assert any("exp" in (entry.fused or "") for entry in ours())

    def test_a_cast_does_not_undo_an_overflow(self):
        a = torch.full((16, 32), 64, dtype=torch.float16, device=self.device)
        assert torch.compile(lambda: (a @ a.T).float(), backend="cutlass")().isinf().all()
        assert [entry.fused for entry in ours()] == ["fp16(acc)"]

    def test_a_value_that_is_returned_is_the_one_that_goes_on(self):
        def function(x, w, residual):
            total = x @ w.T + residual
            return total, total.float() * 3

        inputs = self.randn(64, 32), self.randn(48, 32), self.randn(64, 48)
        total, tripled = torch.compile(function, backend="cutlass")(*inputs)
        assert torch.equal(tripled, total.float() * 3)
        assert "3.0" in ours()[0].fused

    def test_a_bias_that_is_added_to_a_stacked_product_is_rounded_apart(self):
        def function(x, w, bias):
            gate, up = (x @ w.T + bias).chunk(2, -1)
            return gate * up

        x, w = torch.zeros(2, 32, 16, dtype=torch.bfloat16, device=self.device)
        x[:, 0], x[:, 1], w[:, :2] = 256, 1, 1  # 257 rounds to 256
        with config.patch(pattern_matcher=False):  # or Inductor itself would make it an addmm
            found = torch.compile(function, backend="cutlass")(x, w, w.new_full((32,), -254))
        assert found.unique().tolist() == [4]
        assert "gate" in ours()[0].fused

    def test_random_draws_keep_their_order(self):
        def function(x, w):
            y = F.linear(x, w)
            return F.dropout(y), y + torch.randint(9, y.shape, device=y.device)

        x, w = self.randn(64, 32).round(), self.randn(48, 32).round()
        results = []
        with config.patch(fallback_random=True):
            for run in (function, torch.compile(function, backend="cutlass")):
                torch.manual_seed(1)
                results.append(run(x, w))
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert ours()

    def test_equal_values_stay_two_tensors(self):
        def function(x, w):
            y = x @ w.T
            first, second = y.relu(), y.clamp(min=0)
            add_one_(first, second)
            return torch.stack([first, second])

        inputs = self.randn(64, 32).round(), self.randn(48, 32).round()
        assert torch.equal(torch.compile(function, backend="cutlass")(*inputs), function(*inputs))
        assert ours()[0].fused.count("t0") == 3

    def test_eagers_division_is_exact(self):
        def function(x, w, y):
            product = (x @ w.T).float()
            return product / y

        inputs = self.randn(64, 32).round(), self.randn(48, 32).round(), self.randn(64, 48).float()
        with config.patch({"eager_numerics.division_rounding": True}):
            found = torch.compile(function, backend="cutlass")(*inputs)
        assert torch.equal(found, function(*inputs))
        assert "div_rn" in ours()[0].fused
