"""`dubio predict`."""
