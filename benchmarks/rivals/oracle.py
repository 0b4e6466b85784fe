"""do-mpc with the true equations, the true state and the present disturbance: about the least that can be paid."""

import warnings

import numpy as np

HORIZON = 30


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
        sizes |= {f"past{lag}": inputs for lag in range(delay)}
        x, targets, d, *past = (model.set_variable("_x", name, (size, 1)) for name, size in sizes.items())
        actions = [model.set_variable("_u", "action", (inputs, 1)), *past]
        following = casadi.vertcat(*plant.smooth_step(casadi.vertsplit(x), plant.delayed(actions), d))
        for name, value in zip(sizes, [following, targets, plant.drift_memory * d, *actions[:-1]], strict=True):
            model.set_rhs(name, value)
        model.set_variable("_u", "errors", (len(plant.controlled), 1))
        model.setup()

        self.mpc = mpc = do_mpc.controller.MPC(model)
        mpc.settings.n_horizon, mpc.settings.t_step = HORIZON, plant.dt
        mpc.settings.supress_ipopt_output()
        bounds = iter(casadi.vertsplit(model.u["errors"]))

        def size(error):
            """IPOPT needs a smooth cost, so an absolute error is a variable that bounds it from both sides."""
            bound = next(bounds)
            mpc.set_nl_cons(f"bound on {bound}", casadi.vertcat(error - bound, -error - bound), ub=0)
            return bound

        mpc.set_objective(
            lterm=plant.cost(model.x["x"], model.u["action"], model.x["targets"], size), mterm=casadi.DM(0)
        )
        mpc.set_rterm(action=0.0)
        mpc.bounds["lower", "_u", "action"], mpc.bounds["upper", "_u", "action"] = plant.low, plant.high
        mpc.setup()

    def _state(self):
        plant = self.plant
        return np.concatenate([plant.state, plant.targets, [plant.disturbance], *plant.actions[:-1]])

    def reset(self):
        self.mpc.reset_history()
        self.mpc.x0, self.mpc.u0 = self._state(), np.r_[self.plant.rest_action, np.ones(len(self.plant.targets))]
        self.mpc.set_initial_guess()

    def __call__(self, _):
        action = self.mpc.make_step(self._state()).ravel()[: len(self.plant.inputs)]
        if not self.mpc.solver_stats["success"]:
            warnings.warn(f"do-mpc: {self.mpc.solver_stats['return_status']}", stacklevel=1)
        return action
