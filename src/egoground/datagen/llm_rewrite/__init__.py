"""Sentence augmentation with a language model."""
