"""Read preference data: a prompt with a chosen and a rejected reply, or with one reply and its label."""
