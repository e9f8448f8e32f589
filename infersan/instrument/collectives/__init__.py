"""What must stay in a rank's process for its checker to compare it with its peers."""
