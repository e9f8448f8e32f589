"""What the per-layer check and the `layer-gate` fix share: layers, loaders, hooks and the gate."""
