"""Radon in Minnesota's homes, from a check of the prior to a new county and a comparison of two models.

    python examples/radon.py radon_mn.json

The file is posteriordb's copy of the survey that Gelman and Hill (2007) analyse. Without it, homes are simulated.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import dubio
from dubio import inference


def by_county(county, floor, uranium, log_radon=None, use_uranium=True):
    """Each county's basements have a level of their own, which its soil's uranium may explain in part."""
    mean, upstairs = pyro.sample("mean", dist.Normal(1.0, 1.0)), pyro.sample("upstairs", dist.Normal(0.0, 1.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0)) if use_uranium else 0.0
    spread, noise = pyro.sample("spread", dist.HalfNormal(0.5)), pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("county", len(uranium)):
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        level = pyro.deterministic("level", mean + slope * uranium + spread * offset)
    with pyro.plate("home", len(county)):
        pyro.sample("log_radon", dist.Normal(level[county] + upstairs * floor, noise), obs=log_radon)


def survey(path):
    data = {name: torch.tensor(values) for name, values in json.loads(Path(path).read_bytes())["data"].items()}
    county = data["county_idx"] - 1
    uranium = torch.zeros(int(data["J"])).index_put((county,), data["log_uppm"])
    return county, data["floor_measure"], uranium, data["log_radon"]


def simulated():
    torch.manual_seed(0)
    county, floor, uranium = torch.arange(400) % 40, torch.rand(400) < 0.2, 0.4 * torch.randn(40)
    level = 1.5 + 0.7 * uranium + 0.15 * torch.randn(40)
    return county, floor.float(), uranium, level[county] - 0.65 * floor + 0.7 * torch.randn(400)


def picocuries(log_radon):
    low, middle, high = log_radon.flatten().quantile(torch.tensor([0.05, 0.5, 0.95]).double()).exp()
    return f"{middle:.1f} pCi/L (90% between {low:.1f} and {high:.1f})"


if __name__ == "__main__":
    data = county, floor, uranium, log_radon = survey(sys.argv[1]) if sys.argv[1:] else simulated()
    prior = inference.prior_predictive(by_county, data, draws=500)["log_radon"]
    print("Before the data, a home has", picocuries(prior))

    coords = {"county": range(1, len(uranium) + 1)}
    trace = dubio.sample(by_county, data, coords=coords)
    print(trace.summary(sites=["mean", "slope", "upstairs", "spread", "noise"]).round(2))

    replicas = trace.predictive(draws=1000)["log_radon"][0]
    print(f"{(replicas.amin(1) <= log_radon.min()).double().mean():.0%} of replicated surveys have as low a minimum")

    # One basement and one ground floor, in an unseen county whose soil is rich in uranium.
    homes = torch.tensor([0, 0]), torch.tensor([0.0, 1.0]), torch.tensor([0.5])
    new = trace.predictive(args=homes, resample=["offset"])["log_radon"]
    print("A basement in a new county has", picocuries(new[..., 0]))
    print(f"It is above 4 pCi/L with a chance of {(new[..., 0].exp() > 4).double().mean():.0%}")

    without = dubio.sample(by_county, data, {"use_uranium": False}, coords=coords)
    print(inference.compare({"with uranium": trace, "without": without}).round(2))

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    bins = torch.linspace(-3, 5, 33)
    left.hist(replicas[:30].unbind(), bins, histtype="step", color=["0.8"] * 30, label="replicated")
    left.hist(log_radon, bins, histtype="step", color="C0", linewidth=2, label="observed")
    left.set(xlabel="log radon", ylabel="homes", title="Posterior predictive check")
    left.legend()
    levels = trace.summary(sites=["level"])
    right.vlines(uranium, levels["5%"], levels["95%"], color="0.8")
    right.plot(uranium, levels["mean"], ".")
    right.set(xlabel="log uranium", ylabel="log radon in basements", title="Each county, with its 90% interval")
    figure.savefig("radon.png")
