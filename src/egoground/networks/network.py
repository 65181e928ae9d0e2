"""Factories that build a network from a `NetworkConfig`."""

from egoground.networks.config import NetworkConfig
from egoground.networks.detection.network import DetectionNetwork
from egoground.networks.grounding import GroundingNetwork
from egoground.networks.lifted.network import LiftedNetwork

Network = GroundingNetwork | DetectionNetwork


def build_model(config: NetworkConfig) -> Network:
    """Build the network of `config` without its pretrained weights, to load a checkpoint into."""
    if config.detector:
        return DetectionNetwork(config)
    return LiftedNetwork(config) if config.lifted else GroundingNetwork(config)


def new_network(config: NetworkConfig) -> Network:
    """Build a network for training: random weights, except the pretrained encoders in `config`."""
    network = build_model(config)
    network.load_pretrained()
    return network
