functions {
  vector predation(real t, vector z, vector theta) {
    return [(theta[1] - theta[2] * z[2]) * z[1], (theta[4] * z[1] - theta[3]) * z[2]]';
  }
}
data {
  int N;
  array[N] real times;
  array[N, 2] real y;
}
parameters {
  vector<lower=0>[4] theta;
  vector<lower=0>[2] z_init;
  vector<lower=0>[2] sigma;
}
model {
  theta ~ normal([1, 0.05, 1, 0.05]', [0.5, 0.05, 0.5, 0.05]');
  z_init ~ lognormal(log(10), 1);
  sigma ~ lognormal(-1, 1);
  array[N] vector[2] z;
  z[1] = z_init;
  z[2:N] = ode_rk45_tol(predation, z_init, times[1], times[2:N], 1e-5, 1e-3, 500, theta);
  for (k in 1:2) {
    y[:, k] ~ lognormal(log(z[:, k]), sigma[k]);
  }
}
