"""Writes a tiny model of each family with random weights, and the features that timm gives with it.

It needs timm: .venv-vision/bin/python tests/backbones/make.py
"""

import functools
import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from timm.models import efficientnet, mobilenetv3, resnet, vision_transformer
from timm.models._efficientnet_builder import decode_arch_def

HERE = Path(__file__).parent
EFFICIENTNET = ["ds_r1_k3_s1_e1_c8", "ir_r2_k3_s2_e2_c8", "ir_r1_k5_s2_e2_c16", "ir_r1_k3_s2_e2_c16"]
EFFICIENTNET += ["ir_r1_k5_s1_e2_c16", "ir_r1_k5_s2_e2_c24", "ir_r1_k3_s1_e2_c32"]
MOBILENET = [
    ["cn_r1_k3_s2_e1_c8", "cn_r1_k1_s1_e1_c8"],
    ["er_r1_k3_s2_e2_c16"],
    ["uir_r1_a5_k5_s2_e2_c16", "uir_r1_a0_k3_s1_e2_c16", "uir_r1_a3_k0_s1_e2_c16"],
    ["uir_r1_a3_k3_s2_e2_c24", "uir_r1_a0_k0_s1_e2_c24"],
    ["cn_r1_k1_s1_c48"],
]
vit = functools.partial(vision_transformer.VisionTransformer, 40, 8, depth=1, mlp_ratio=0.25, dynamic_img_size=True)
MODELS = {
    "resnet18": lambda: resnet.ResNet(resnet.BasicBlock, (2, 1, 1, 1), 2, channels=(8, 8, 16, 16)),
    "resnet50": lambda: resnet.ResNet(resnet.Bottleneck, (2, 1, 1, 1), 2, channels=(4, 4, 8, 8)),
    "efficientnet_b0": lambda: efficientnet.EfficientNet(
        decode_arch_def([[f"{block}_se0.25"] for block in EFFICIENTNET]), 2, 48, stem_size=8, act_layer=torch.nn.SiLU
    ),
    "mobilenetv4_conv_small": lambda: mobilenetv3.MobileNetV3(
        decode_arch_def(MOBILENET), 2, stem_size=8, num_features=64, head_bias=False, head_norm=True
    ),
    "vit_tiny_patch16_224": lambda: vit(num_classes=2, embed_dim=64, num_heads=1),
    "vit_small_patch14_reg4_dinov2": lambda: vit(
        num_classes=0, embed_dim=128, num_heads=2, init_values=1.0, reg_tokens=4, no_embed_class=True
    ),
}


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
    pixels = np.random.default_rng(0).integers(256, size=(1, 64, 96, 3), dtype=np.uint8)
    images = ((torch.from_numpy(pixels) / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
    for name, make in MODELS.items():
        model = make().eval()
        for key, weight in model.state_dict().items():
            if weight.ndim > 1:
                weight.normal_(0, weight[0].numel() ** -0.5 * (1.4 if "weight" in key else 20))
            elif weight.ndim == 1:
                weight.uniform_(0.85, 1.15).sub_(key.endswith(("bias", "mean")) * 1.0)
        state = {key: weight.half() for key, weight in model.state_dict().items()}
        model.load_state_dict(state)
        hidden = model.forward_features(images)
        features = model.forward_head(hidden, pre_logits=True)
        if name.startswith("vit"):
            features = torch.cat([features, hidden[:, model.num_prefix_tokens :].mean(1)], 1)
        folder = HERE / name
        folder.mkdir(exist_ok=True)
        safetensors.torch.save_file(state, folder / "model.safetensors")
        config = {"architecture": name, "pretrained_cfg": {"mean": mean, "std": std}}
        (folder / "config.json").write_text(json.dumps(config) + "\n")
        np.save(folder / "features.npy", features.numpy())


if __name__ == "__main__":
    main()
