"""The manual's two recipes for training, beside the same training in one framework."""

import copy
import gc
import re
import sys
import types

import pytest
from numpy.testing import assert_allclose

import devctx

from ..support import ROOT, eventually, need

torch, jax = need("torch"), need("jax")
pytestmark = pytest.mark.isolated


def run_recipe(title):
    text = (ROOT / "docs" / "recipes.md").read_text().partition(f"## {title}\n")[2]
    names = vars(sys.modules.setdefault("recipe", types.ModuleType("recipe")))
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names)
    return names


def arrays_alive():
    gc.collect()
    return sum(type(x) is torch.Tensor for x in gc.get_objects()) + len(jax.live_arrays())


def assert_memory_stays_flat(step):
    for _ in range(20):
        step()
    before = arrays_alive()
    for _ in range(1000):
        step()
    assert eventually(lambda: arrays_alive() <= before)


def test_a_hugging_face_model_with_checkpointing_from_a_jitted_optax_loop():
    need("transformers"), need("optax")
    recipe = run_recipe("Training a torch module from JAX")
    model, tokens, twin = recipe["model"], recipe["tokens"], copy.deepcopy(recipe["model"])
    assert model.is_gradient_checkpointing and model.training
    twin.gradient_checkpointing_disable()
    # Other weights than those that the module holds.
    params = jax.tree.map(lambda x: 0.5 * x, recipe["params"])
    twin.load_state_dict(devctx.to(params, "torch"), strict=False)
    gradient = jax.jit(jax.grad(lambda params: recipe["apply"](params, tokens).loss))
    torch.manual_seed(1)
    found = jax.block_until_ready(gradient(params))
    torch.manual_seed(1)
    ids = torch.tensor(tokens.tolist())
    twin(ids, labels=ids).loss.backward()
    for name, parameter in twin.named_parameters():
        assert_allclose(found[name], parameter.grad, rtol=1e-4, atol=1e-6, err_msg=name)

    def step():
        _, recipe["params"], recipe["state"] = jax.block_until_ready(
            recipe["step"](recipe["params"], recipe["state"], tokens)
        )

    assert_memory_stays_flat(step)


def test_a_flax_model_from_a_compiled_torch_loop():
    need("flax.linen")
    recipe = run_recipe("Training a flax model from torch")
    params, x, optimizer = recipe["params"], recipe["x"], recipe["optimizer"]

    def step():
        optimizer.zero_grad()
        recipe["loss_of"](params, x).backward()

    step()
    own, inputs = devctx.to((params, x), "jax", detach=True)
    loss = lambda own: ((recipe["model"].apply(own, inputs) - inputs[:, :1]) ** 2).mean()  # noqa: E731
    for found, expected in zip(*map(jax.tree.leaves, (params, jax.grad(loss)(own))), strict=True):
        assert_allclose(found.grad, expected, rtol=1e-4, atol=1e-6)
    assert_memory_stays_flat(step)
