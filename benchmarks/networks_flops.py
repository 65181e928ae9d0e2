"""Count FLOPs and parameters as in Table 3 of the ProxyTransformation paper.

    python benchmarks/networks_flops.py

The count covers the matrix multiplications of one stack of three blocks, at two FLOPs per
multiply-add. The paper states neither the cluster count nor the proxy count. Its values match
1,036 clusters and 12 proxies; the official code retains 691 clusters.
"""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from egoground.networks.config import ProxyConfig
from egoground.networks.proxy_transformation.official import OfficialProxyBlock

PAPER_COSTS = {"self": "8.36 G, 2.52 M", "cross": "4.53 G, 2.42 M", "proxy": "4.97 G, 2.71 M"}
EMBED_DIM, NUM_HEADS, BLOCK_COUNT, PROXY_COUNT = 256, 8, 3, 12


def measure_stack_cost(attention: str, drop_ratio: float, grid_size: int = 12) -> str:
    config = ProxyConfig("released", attention=attention, drop_ratio=drop_ratio, grid=grid_size)
    cluster_count = config.retained_cluster_count
    # The paper counts one bias entry per retained cluster, as in the released form.
    block = OfficialProxyBlock(config, EMBED_DIM, NUM_HEADS, cluster_count, drop_path=0.0)
    x, proxies = torch.zeros(1, cluster_count, EMBED_DIM), torch.zeros(1, PROXY_COUNT, EMBED_DIM)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        block(x, torch.arange(cluster_count)[None], proxies, proxies[..., 0] == 0)
    flop_count = BLOCK_COUNT * counter.get_total_flops()
    parameter_count = BLOCK_COUNT * sum(parameter.numel() for parameter in block.parameters())
    return f"{flop_count / 1e9:.2f} G, {parameter_count / 1e6:.2f} M"


if __name__ == "__main__":
    print("| Attention | Paper | Ours, 1,036 clusters | 691 clusters | 5,529 clusters |")
    print("|---|---|---|---|---|")
    for attention, paper_cost in PAPER_COSTS.items():
        settings = ((0.4, 12), (0.6, 12), (0.6, 24))
        costs = [measure_stack_cost(attention, *setting) for setting in settings]
        print(f"| {attention} | {paper_cost} | {' | '.join(costs)} |")
