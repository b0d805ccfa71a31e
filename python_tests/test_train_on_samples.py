"""The example that trains on neighbour samples."""

import runpy
from types import SimpleNamespace

import pytest
import torch

from support import ROOT

SCRIPT = str(ROOT / "examples" / "train_on_samples.py")


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(SCRIPT))


@pytest.mark.parametrize("layer", ["GIN", "Transformer"])
def test_only_with_landmarks_does_a_sample_give_the_whole_graphs_result(example, layer):
    data = example.make_graph(None, 1000)
    drawn, nodes = example.draw_neighbours(data.edge_index), torch.arange(1000)
    assert drawn[1].bincount().equal(data.edge_index[1].bincount().clamp(max=example.FANOUT))
    for landmarks in (torch.tensor([3, 500, 900]), nodes[:0]):
        model = example.Model(example.LAYERS[layer](), landmarks)
        whole = model(example.Sample(data.x, drawn, nodes, landmarks))[:40]
        for size in (40, 7):
            out = example.predict(model, data.x, drawn, nodes[:40], size)
            assert torch.allclose(out, whole, atol=1e-5) == (len(landmarks) > 0)


def test_the_landmarks_reach_seeds_that_are_far_from_them(example):
    data, seeds = example.make_graph(None, 1000), torch.tensor([0, 1])
    model = example.Model(example.LAYERS["GIN"](), torch.tensor([500]))
    x = data.x.requires_grad_()
    model(example.sample(x, data.edge_index, seeds, model.landmarks)).sum().backward()
    assert x.grad[500].any()
    assert not x.grad[250].any()


def test_it_learns_and_counts_the_predictions_that_change(monkeypatch, capsys, tmp_path):
    cliques = [(g + u, g + v) for g in range(0, 1200, 6) for v in range(6) for u in range(v)]
    (path := tmp_path / "edges.txt").write_text("".join(f"{u} {v}\n" for u, v in cliques))
    monkeypatch.setattr("sys.argv", [SCRIPT, str(path), "--seeds", "1", "--epochs", "3"])
    runpy.run_path(SCRIPT, run_name="__main__")
    fixed, sampled = (
        [float(word[:-1]) for word in line.split() if word.endswith("%")]
        for line in capsys.readouterr().out.splitlines()[2:]
    )
    assert min(fixed[0], sampled[0]) > 70
    assert fixed[1:] == [0, 0]
    assert min(sampled[1:]) > 0
