"""The modules of SpatioAwareGrounding3D. docs/papers.md lists where the paper is interpreted."""
