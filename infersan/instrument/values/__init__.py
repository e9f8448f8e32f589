"""What the rules on values need in any engine. Hooks of each feed these."""
