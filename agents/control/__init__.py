"""Agents that act in Gymnasium environments."""
