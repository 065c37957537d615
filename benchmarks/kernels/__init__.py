"""Times the GPU's main kernels without a model file."""
