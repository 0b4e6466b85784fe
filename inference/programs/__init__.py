"""The one bridge from a Pyro program to a density that every generic method reads."""
