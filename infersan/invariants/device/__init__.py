"""Rules about tensors on the device."""
