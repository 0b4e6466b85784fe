"""What every layer shares: protocols, predictives, scaling, randomness, storage and errors. Private."""
