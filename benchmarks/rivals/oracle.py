"""do-mpc with the true equations, the true state and the present disturbance: about the least that can be paid."""

import warnings

import numpy as np

HORIZON = 40


class Oracle:
    """A policy for the very `plant` that it reads. Its state also holds the targets and the actions still under way."""

    def __init__(self, plant):
        warnings.filterwarnings("ignore", category=FutureWarning, module="casadi")  # on NumPy's functions of symbols
        with warnings.catch_warnings(action="ignore"):  # it lists its optional parts
            import casadi
            import do_mpc

        self.plant, model = plant, do_mpc.model.Model("discrete")
        inputs, delay = len(plant.inputs), max(delay for _, delay in plant.taps)
        sizes = {"x": len(plant.rest), "targets": len(plant.controlled), "d": 1}
        sizes |= {f"past{lag}": inputs for lag in range(delay + 1)}
        x, targets, d, *past = (model.set_variable("_x", name, (size, 1)) for name, size in sizes.items())
        actions = [model.set_variable("_u", "action", (inputs, 1)), *past[:-1]]
        following = casadi.vertcat(*plant.smooth_step(casadi.vertsplit(x), plant.delayed(actions), d))
        for name, value in zip(sizes, [following, targets, plant.drift_memory * d, *actions], strict=True):
            model.set_rhs(name, value)
        model.setup()

        corner = plant.sensors[plant.measured.index(plant.controlled[0])].noise  # IPOPT needs a smooth cost
        x, targets, last = model.x["x"], model.x["targets"], model.x["past0"]
        cost = plant.cost(x, last, targets, lambda error: casadi.sqrt(error**2 + corner**2))
        self.mpc = mpc = do_mpc.controller.MPC(model)
        mpc.settings.n_horizon, mpc.settings.t_step = HORIZON, plant.dt
        mpc.settings.supress_ipopt_output()
        mpc.set_objective(lterm=cost, mterm=cost)
        mpc.set_rterm(action=0.0)
        mpc.bounds["lower", "_u", "action"], mpc.bounds["upper", "_u", "action"] = plant.low, plant.high
        mpc.setup()

    def _state(self):
        plant = self.plant
        return np.concatenate([plant.state, plant.targets, [plant.disturbance], *plant.actions])

    def reset(self):
        self.mpc.reset_history()
        self.mpc.x0, self.mpc.u0 = self._state(), self.plant.rest_action
        self.mpc.set_initial_guess()

    def __call__(self, _):
        action = self.mpc.make_step(self._state()).ravel()
        if not self.mpc.solver_stats["success"]:
            warnings.warn(f"do-mpc: {self.mpc.solver_stats['return_status']}", stacklevel=1)
        return action
