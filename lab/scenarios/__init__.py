"""Traffic that provokes a defect, or that must raise no alarm."""
