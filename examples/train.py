"""A torch model with a JAX layer trains to the same loss as its all-torch twin."""

import jax.numpy as jnp
import torch

import devctx

gate_in_jax = devctx.bridge(lambda h, slope: h * jnp.tanh(slope * h), "jax")


def gate_in_torch(h, slope):
    return h * torch.tanh(slope * h)


class Model(torch.nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.first, self.last = torch.nn.Linear(2, 16), torch.nn.Linear(16, 1)
        self.gate, self.slope = gate, torch.nn.Parameter(torch.ones(16))

    def forward(self, x):
        return self.last(self.gate(self.first(x), self.slope)).squeeze(1)


def train(gate):
    """The loss at each step."""
    torch.manual_seed(0)
    model, x = Model(gate), torch.randn(128, 2)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for _ in range(200):
        loss = torch.nn.functional.mse_loss(model(x), x[:, 0] * x[:, 1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    for name, gate in {"all torch": gate_in_torch, "JAX layer": gate_in_jax}.items():
        losses = train(gate)
        print(f"{name}: loss {losses[0]:.5f} -> {losses[-1]:.5f}")
