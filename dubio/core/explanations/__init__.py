"""What a posterior makes of each of the user's columns: how much it matters, and what it does."""
