"""The modules that fill the dispatch table, other than those that define a method."""

import dubio.inference.gp.fitting
import dubio.inference.gp.generalised.fitting
import dubio.inference.gp.generalised.from_draws
import dubio.inference.gp.sampled
import dubio.inference.gp.sparse.fitting
import dubio.inference.linear.from_draws
import dubio.inference.networks.bayes_by_backprop
import dubio.inference.networks.chains
import dubio.inference.networks.langevin
import dubio.inference.networks.laplace
import dubio.inference.residual  # noqa: F401
