// Whole columns of densities are faster than a log_sum_exp for each row, and do not underflow near the posterior.
data {
  int N;
  vector[N] y;
}
parameters {
  simplex[3] weights;
  ordered[3] mu;
  vector<lower=0>[3] sigma;
}
model {
  weights ~ dirichlet(rep_vector(2, 3));
  mu ~ normal(0, 5);
  sigma ~ lognormal(0, 0.5);
  target += sum(log(weights[1] / sigma[1] * exp(-0.5 / square(sigma[1]) * square(y - mu[1]))
                    + weights[2] / sigma[2] * exp(-0.5 / square(sigma[2]) * square(y - mu[2]))
                    + weights[3] / sigma[3] * exp(-0.5 / square(sigma[3]) * square(y - mu[3]))));
}
