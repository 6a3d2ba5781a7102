import pytest
import torch

from isofm import IsofmError
from isofm.nets import Architecture, build

IMAGE_SHAPES = [(1, 8, 8), (3, 12, 20), (3, 7, 9), (1, 19, 5), (4, 1, 1)]
CASES = [(name, shape) for name in ("unet-tiny", "dit-tiny/2") for shape in IMAGE_SHAPES]
CASES += [("dit-tiny", (5, 2)), ("dit-tiny/4", (7, 3)), ("mlp-tiny", (1,)), ("mlp-tiny", (2, 3, 4))]


@pytest.mark.parametrize(("classes", "count"), [(10, 32_485_260), (0, 32_481_804)])
def test_dit_s2_parameter_count_matches_the_paper(classes, count):
    with torch.device("meta"):
        net = build(Architecture.named("dit-s/2", (3, 32, 32), classes))
    assert sum(weight.numel() for weight in net.parameters()) == count


@pytest.mark.parametrize(("name", "shape"), CASES)
@torch.no_grad()
def test_output_row_depends_on_each_of_its_inputs_and_on_no_other_row(name, shape):
    net = build(Architecture.named(name, shape, classes=3, condition_size=2, jumps=True))
    for weight in net.parameters():
        weight.normal_(std=0.1)  # a newly initialized network outputs zero

    def run_network(x, t, label, vector, h):
        return net(x, t, {"label": label, "vector": vector}, h)

    inputs = [
        torch.randn(3, *shape),
        torch.rand(3),
        torch.tensor([0, 1, 3]),
        torch.randn(3, 3),
        torch.rand(3),
    ]
    v = run_network(*inputs)
    assert v.shape == (3, *shape)
    torch.testing.assert_close(run_network(*(rows[1:2] for rows in inputs)), v[1:2], atol=1e-3, rtol=1e-3)
    for changed in inputs:
        assert not torch.equal(
            run_network(*(rows.roll(1, 0) if rows is changed else rows for rows in inputs)), v
        )


@pytest.mark.parametrize(
    ("name", "message"), [("resnet", "no network 'resnet'"), ("unet-s", r"shape \(4,\)")]
)
def test_unknown_or_incompatible_network_is_rejected(name, message):
    with pytest.raises(IsofmError, match=message):
        Architecture.named(name, (4,))
