"""The sparse 3D ResNet, which maps a voxelized point cloud to four feature levels."""

from typing import Literal

from torch import nn

from egoground.networks.config import SparseConfig
from egoground.ops.layers import BatchNorm, InstanceNorm, SparseConv, max_pool
from egoground.ops.voxels import SparseTensor


def _apply_relu(x: SparseTensor) -> SparseTensor:
    return x.replace_features(x.features.relu_())


class _SparseResidualBlock(nn.Module):
    def __init__(self, c_in: int, c_out: int, stride: Literal[1, 2] = 1) -> None:
        super().__init__()
        self.conv1, self.norm1 = SparseConv(c_in, c_out, stride=stride), BatchNorm(c_out)
        self.conv2, self.norm2 = SparseConv(c_out, c_out), BatchNorm(c_out)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend([SparseConv(c_in, c_out, 1, stride), BatchNorm(c_out)])

    def forward(self, x: SparseTensor) -> SparseTensor:
        y = _apply_relu(self.norm1(self.conv1(x)))
        return _apply_relu(self.norm2(self.conv2(y)) + self.shortcut(x))


class SparseResNet(nn.Module):
    def __init__(self, config: SparseConfig) -> None:
        super().__init__()
        c_in = config.widths[0]
        self.stem = SparseConv(3, c_in, stride=2)
        self.stem_norm = InstanceNorm(c_in) if config.stem_norm == "instance" else BatchNorm(c_in)
        self.stages = nn.ModuleList()
        for c_out, block_count in zip(config.widths, config.blocks, strict=True):
            blocks = [_SparseResidualBlock(c_in, c_out, stride=2)]
            blocks += [_SparseResidualBlock(c_out, c_out) for _ in range(block_count - 1)]
            self.stages.append(nn.Sequential(*blocks))
            c_in = c_out
        for module in self.modules():
            if isinstance(module, SparseConv):
                offset_count, _, c_out = module.kernel.shape
                nn.init.normal_(module.kernel, std=(2 / (offset_count * c_out)) ** 0.5)

    def forward(self, cloud: SparseTensor) -> list[SparseTensor]:
        """Return the features of `cloud` at strides 8, 16, 32 and 64."""
        x = max_pool(_apply_relu(self.stem_norm(self.stem(cloud))))
        levels = []
        for stage in self.stages:
            x = stage(x)
            levels.append(x)
        return levels
