"""Rules on what the front end hands to a client."""
