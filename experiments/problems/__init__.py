"""The data sets, objectives, search spaces and POMDPs that tasks work on."""
