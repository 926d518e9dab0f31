"""A physics-informed network in torch, with a JAX layer, beside its all-torch twin.

It learns the u for which u'' = -u, u(0) = 0 and u'(0) = 1, which is the sine. The loss holds second
derivatives, so training takes third ones through the layer.
"""

import jax.numpy as jnp
import torch

import devctx

gate_in_jax = devctx.bridge(lambda h, slope: jnp.tanh(slope * h), "jax")


def gate_in_torch(h, slope):
    return torch.tanh(slope * h)


class Network(torch.nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.first, self.last = torch.nn.Linear(1, 16), torch.nn.Linear(16, 1)
        self.gate, self.slope = gate, torch.nn.Parameter(torch.ones(16))

    def forward(self, t):
        return self.last(self.gate(self.first(t[:, None]), self.slope)).squeeze(1)


def derivative(y, t):
    return torch.autograd.grad(y.sum(), t, create_graph=True)[0]


def train(gate, steps=150):
    """The loss at each step, and the largest error at the end."""
    torch.manual_seed(0)
    network, t = Network(gate), torch.linspace(0, 2, 32, requires_grad=True)
    optimizer, losses = torch.optim.Adam(network.parameters(), lr=0.02), []
    for _ in range(steps):
        u = network(t)
        du = derivative(u, t)
        loss = (derivative(du, t) + u).square().mean() + u[0] ** 2 + (du[0] - 1) ** 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, (network(t) - t.sin()).abs().max().item()


if __name__ == "__main__":
    for name, gate in {"all torch": gate_in_torch, "JAX layer": gate_in_jax}.items():
        losses, error = train(gate)
        print(f"{name}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, error {error:.3f}")
