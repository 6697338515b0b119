"""Who may connect: the fleet's certificate authority, and the broker's configuration that follows from it."""
