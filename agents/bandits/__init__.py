"""Bandits: choosing again and again among a few arms, when every reward counts."""
