"""The OWL-ViT and OWLv2 open-vocabulary 2D detectors."""
