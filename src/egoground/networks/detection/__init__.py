"""The FCAF3D detector that pretrains the backbones."""
