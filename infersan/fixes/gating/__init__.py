"""What the per-layer check and the `layer-gate` fix share: layers, loaders, wires and the gate."""
