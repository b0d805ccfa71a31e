"""Layers for an adjacency matrix, in the styles of public code. Each takes five channels."""

import math

import torch
from torch import nn
from torch.nn import functional


class Layer(nn.Module):
    RANKS = (2, 3)  # of the x that it takes

    def __init__(self, inputs=5, outputs=6):
        super().__init__()
        self.lin = nn.Linear(inputs, outputs)


class Kipf(Layer):
    RANKS = (2,)

    def forward(self, input, adj):
        return torch.spmm(adj, torch.mm(input, self.lin.weight.T)) + self.lin.bias


class DiffPoolConv(Layer):
    def forward(self, x, adj):
        return functional.normalize(self.lin(torch.matmul(adj, x) + x), dim=-1)


class MeanSage(Layer):
    RANKS = (3,)

    def __init__(self):
        super().__init__(10)

    def forward(self, h, adjacency, mask):
        mean = torch.bmm(adjacency, h) / adjacency.sum(2, keepdim=True).clamp(min=1)
        return self.lin(torch.cat([h, mean], 2)) * mask.view(*h.shape[:2], 1)


class RowNormalised(Layer):
    def forward(self, A, X):
        A = A + torch.eye(A.size(-1), device=A.device)
        return (A / A.sum(-1, keepdim=True)) @ self.lin(X)


class Symmetric(Layer):
    def forward(self, x, adj_mat):
        scale = adj_mat.sum(-1).pow(-0.5)
        scale = torch.diag_embed(scale.masked_fill(scale.isinf(), 0))
        return scale @ adj_mat @ scale @ self.lin(x)


class Dgcnn(Layer):
    """The EEG model, which normalises a rectified matrix."""

    def forward(self, x, A):
        A = functional.relu(A)
        A = A + A.transpose(-1, -2)
        d = 1 / torch.sqrt(A.sum(-2) + 1e-10)
        return self.lin((d[..., :, None] * A * d[..., None, :]).matmul(x))


class MixHop(Layer):
    def forward(self, x, adj):
        return sum(torch.matrix_power(adj, hops) @ self.lin(x) / 4**hops for hops in range(3))


class Chebyshev(Layer):
    def forward(self, x, adj):
        eye = torch.eye(adj.size(-1)).type_as(adj)
        d = adj.sum(-1, keepdim=True).clamp(min=1) ** -0.5
        laplacian = eye - d * adj * d.mT
        terms = [eye, laplacian]
        for _ in range(2):
            terms.append(2 * laplacian @ terms[-1] - terms[-2])
        return self.lin(sum(term @ x * place for place, term in enumerate(terms, 1)))


class StGcn(Layer):
    RANKS = (3,)

    def forward(self, x, A):
        x = self.lin(x).mT.unflatten(1, (2, 3))
        return torch.einsum("nctv,nvw->nctw", (x, A)).flatten(1, 2).mT


class Heads(Layer):
    RANKS = (3,)

    def forward(self, x, adj, node_mask=None):
        heads = self.lin(x).unflatten(2, (2, 3)).transpose(1, 2)
        return (adj.unsqueeze(1).repeat(1, 2, 1, 1) @ heads).transpose(1, 2).flatten(2)


class Gated(Layer):
    """GGNN's two directions, on a matrix without its loops."""

    def forward(self, state, adj):
        adj = (adj > 0).to(state.dtype) * (1 - torch.eye(adj.size(-1), dtype=state.dtype))
        return self.lin(adj @ state).sigmoid() * self.lin(adj.mT @ state.tanh())


class PyGat(Layer):
    def forward(self, h, adj):
        h = self.lin(h)
        scores = functional.leaky_relu(h[..., :1] + h[..., 1:2].mT, 0.2)
        return torch.where(adj > 0, scores, -9e15 * torch.ones_like(scores)).softmax(-1) @ h


class MoleculeAttention(Layer):
    RANKS = (3,)

    def forward(self, x, adj_matrix, mask):
        h = self.lin(x)
        scores = (h @ h.mT / math.sqrt(6)).masked_fill(mask.unsqueeze(1) == 0, -1e12)
        by_bonds = adj_matrix / (adj_matrix.sum(dim=-1).unsqueeze(2) + 1e-6)
        return (0.5 * scores.softmax(-1) + 0.5 * by_bonds) @ h


LINEAR = [Kipf, DiffPoolConv, MeanSage, RowNormalised, Symmetric, Dgcnn, MixHop, Chebyshev]
LINEAR += [StGcn, Heads, Gated]
LAYERS = [*LINEAR, PyGat, MoleculeAttention]
