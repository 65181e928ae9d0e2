"""Named network configs. Those that end in `-released` reproduce the official code."""

from dataclasses import replace

from egoground.networks.config import (
    DecoderConfig,
    DetectorConfig,
    FusionConfig,
    ImageConfig,
    InputConfig,
    LiftedConfig,
    LossConfig,
    NeckConfig,
    NetworkConfig,
    ProxyConfig,
    SparseConfig,
    SpatioAwareConfig,
    TextConfig,
)

_CLIP_TEXT = TextConfig("openai/clip-vit-large-patch14-336")

_RELEASED_BASELINE = NetworkConfig(
    input=InputConfig(antialias=False),
    image=ImageConfig(pretrained=None, stem=16, blocks=(3, 4, 6, 3), bottleneck=True),
    sparse=SparseConfig(position="corner"),
    fusion=FusionConfig("released", occlusion_m=None),
    neck=NeckConfig(pruning="released"),
    loss=LossConfig("numbers", "one way", selection=False),
)

_RELEASED_PROXY = ProxyConfig(
    "released", max_offset_m=4.0, radius_m=3.0, cluster_points=30, dropout=0.2, drop_path=0.2
)

_SMALL_NETWORK = NetworkConfig(
    width=128,
    heads=4,
    input=InputConfig(views=200, points=32_000, image_px=64),
    image=ImageConfig(pretrained=None, widths=(32, 32, 32, 32)),
    sparse=SparseConfig(widths=(32, 64, 64, 96), blocks=(1, 1, 1, 1)),
    neck=NeckConfig(keep=1500, norm_over="kept"),
    decoder=DecoderConfig(queries=64, layers=3, feed_forward=384),
    lifted=LiftedConfig(),
)

PRESETS = {
    "baseline": NetworkConfig(),
    "proxy": NetworkConfig(text=_CLIP_TEXT, proxy=ProxyConfig()),
    "spatio-aware": NetworkConfig(spatio_aware=SpatioAwareConfig()),
    "combined": NetworkConfig(
        text=_CLIP_TEXT, proxy=ProxyConfig(), spatio_aware=SpatioAwareConfig()
    ),
    "small": _SMALL_NETWORK,
    "detector": NetworkConfig(width=128, neck=NeckConfig(100_000), detector=DetectorConfig()),
    "baseline-released": _RELEASED_BASELINE,
    "proxy-released": replace(_RELEASED_BASELINE, text=_CLIP_TEXT, proxy=_RELEASED_PROXY),
    "detector-released": replace(
        _RELEASED_BASELINE,
        width=128,
        neck=NeckConfig(100_000, "released"),
        detector=DetectorConfig(),
    ),
}
