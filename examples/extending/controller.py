"""A controller to compare agents against. In a config: `agent = { kind = "fixed", policy = "controller:pid" }`."""

from dataclasses import dataclass

from dubio import agents


@dataclass
class PID:
    """Pushes CartPole's cart under its pole."""

    proportional: float
    integral: float
    derivative: float
    total: float = 0.0

    def reset(self):
        self.total = 0.0

    def __call__(self, observation):
        angle, angular_velocity = observation[2:]
        self.total += angle
        return int(self.proportional * angle + self.integral * self.total + self.derivative * angular_velocity > 0)


pid = PID(proportional=1.0, integral=0.05, derivative=0.3)

if __name__ == "__main__":
    for agent in (agents.Fixed(policy=pid), agents.Random()):
        policy = agents.train(agent, "CartPole-v1", steps=1).policy
        print(f"{agent.kind}: mean return", agents.evaluate(policy, "CartPole-v1", episodes=5).mean().item())
