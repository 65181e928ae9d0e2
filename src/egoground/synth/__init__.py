"""Procedural rooms and an RGB-D renderer, which needs the `synth` extra. See docs/synth.md."""
