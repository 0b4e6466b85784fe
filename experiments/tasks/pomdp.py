"""The pomdp task."""
