"""Calibrate one response with kohgpjax and NumPyro's NUTS, and print the cost as JSON.

`benchmark.py` runs this in a process of its own. It needs the `benchmark` extra and not gpcalib.
Usage: peer.py FOLDER, which holds simulations.csv and experiments.csv with columns x*, theta*, y1.
"""

import json
import sys
import time
from pathlib import Path

import gpjax as gpx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import pandas as pd
from kohgpjax.dataset import KOHDataset
from kohgpjax.kohmodel import KOHModel
from kohgpjax.parameters import ModelParameters, ParameterPrior
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

WARM_UP, DRAWS = 500, 2000


def rbf(stated):
    scales = stated["lengthscales"]
    return gpx.kernels.RBF(
        active_dims=list(range(len(scales))),
        lengthscale=jnp.array([scales[name] for name in sorted(scales)]),
        variance=jnp.array(stated["variances"]["variance"]),
    )


class Model(KOHModel):
    def k_eta(self, params_constrained):
        return rbf(params_constrained["eta"])

    def k_delta(self, params_constrained):
        return rbf(params_constrained["delta"])


def log_normal(name, median, width):
    return ParameterPrior(dist.LogNormal(jnp.log(median), width), name=name)


def process(name, columns, sd, length, width):
    return {
        "variances": {"variance": log_normal(f"{name}_variance", sd**2, 2.0)},
        "lengthscales": {
            f"z{i}": log_normal(f"{name}_z{i}", length, width) for i in range(columns)
        },
    }


def main(folder):
    jax.config.update("jax_enable_x64", True)
    runs, field = (pd.read_csv(folder / f"{name}.csv") for name in ("simulations", "experiments"))
    inputs, parameters = (list(runs.filter(regex=f"^{stem}")) for stem in ("x", "theta"))
    began = time.process_time()

    def dataset(table, columns):
        y = (table[["y1"]] - runs["y1"].mean()) / runs["y1"].std()
        return gpx.Dataset(jnp.array(table[columns].to_numpy()), jnp.array(y.to_numpy()))

    # As near to gpcalib's default priors as the package allows.
    columns = len(inputs) + len(parameters)
    uniform = dist.Uniform(0.0, 1.0)
    priors = {
        "thetas": {
            f"theta_{i}": ParameterPrior(uniform, name=f"theta_{i}") for i in range(len(parameters))
        },
        "eta": process("eta", columns, 1.0, 0.7 * columns**0.5, 1.5),
        "delta": process("delta", len(inputs), 0.25, 0.6, 0.7),
        "epsilon": {"variances": {"obs_noise": log_normal("noise", 0.03**2, 3.0)}},
    }
    stated = ModelParameters(prior_dict=priors)
    data = KOHDataset(dataset(field, inputs), dataset(runs, inputs + parameters))
    energy = Model(model_parameters=stated, kohdataset=data).get_KOH_neg_log_pos_dens_func()
    leaves = jax.tree.leaves(priors)
    start = jnp.array([prior.inverse(prior.distribution.icdf(0.5)) for prior in leaves])
    mcmc = MCMC(
        NUTS(potential_fn=energy, dense_mass=True),
        num_warmup=WARM_UP,
        num_samples=DRAWS,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), init_params=start)
    theta = jax.nn.sigmoid(mcmc.get_samples()[:, -len(parameters) :]).block_until_ready()
    seconds = time.process_time() - began
    ess = float(effective_sample_size(theta[None]).min())
    print(
        json.dumps(
            {
                "seconds": seconds,
                "ess": ess,
                "mean": theta.mean(0).tolist(),
                "sd": theta.std(0).tolist(),
            }
        )
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
