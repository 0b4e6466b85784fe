"""Plants from control textbooks, as Gymnasium environments."""

import gymnasium

from dubio.agents.plants.machines import BallAndBeam, Crane, Cruise, Servo
from dubio.agents.plants.processes import Column, HeatedRoom, Reactor, Tanks

PLANTS = (Servo, HeatedRoom, Reactor, Tanks, Column, BallAndBeam, Cruise, Crane)
EPISODE_STEPS = 100

for _plant in PLANTS:
    _entry = f"{_plant.__module__}:{_plant.__name__}"
    gymnasium.register(f"dubio/{_plant.__name__}-v0", _entry, max_episode_steps=EPISODE_STEPS)
