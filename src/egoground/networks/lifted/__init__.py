"""`LiftedNetwork`, the network of the `small` preset: a frozen 2D detector replaces both encoders.

The detector's boxes are rasterized into feature maps (`detection_features`). The neck's voxels
propose objects, which are matched to those boxes (`proposals`). Words are embedded in the
detector's text space (`word_encoder`). `decoder` attends over the objects, and `losses` supervises
all of them at each step.
"""
