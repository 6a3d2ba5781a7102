import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from isofm.nets.backbones import MODEL_ID, RandomBackbone, load_backbone


@pytest.mark.parametrize("channels", [1, 3])
@torch.no_grad()
def test_features_with_folded_batch_norms_match_timm(channels):
    backbone, images = load_backbone(pretrained=True), torch.rand(2, channels, 64, 96)
    reference = timm.create_model(MODEL_ID.removeprefix("timm/")).eval()
    reference.load_state_dict(
        load_file(hf_hub_download(MODEL_ID, "model.safetensors", local_files_only=True))
    )
    mean, std = (torch.tensor(reference.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    x, outputs = reference.bn1(reference.conv_stem((images - mean) / std)), []
    for block in reference.blocks:
        x = block(x)
        outputs.append(x)

    assert not any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules())
    expected = [outputs[index] for index in (1, 2, 4, 5)]
    torch.testing.assert_close(backbone.train()(2 * images - 1), expected, rtol=1e-3, atol=1e-2)


def test_each_backbone_is_a_frozen_independent_copy():
    first, second = load_backbone(pretrained=True), load_backbone(pretrained=True)
    assert not any(weight.requires_grad for weight in first.parameters())
    next(first.parameters()).zero_()
    assert next(second.parameters()).any()


def test_the_random_backbone_does_not_depend_on_the_global_seed():
    images = torch.rand(2, 1, 32, 32)
    expected = RandomBackbone()(images)
    torch.manual_seed(1)
    torch.testing.assert_close(RandomBackbone()(images), expected, rtol=0, atol=0)
