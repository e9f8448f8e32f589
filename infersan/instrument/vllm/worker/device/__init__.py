"""The checks that run on the device."""
