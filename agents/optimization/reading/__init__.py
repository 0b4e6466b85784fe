"""What a campaign has shown: its best setting, which factors matter, how well it predicts, and whether to stop."""
