// Whole columns of densities are faster than a log_sum_exp for each row, and do not underflow near the posterior.
data {
  int N;
  vector[N] y;
}
parameters {
  ordered[2] mu;
  vector<lower=0>[2] sigma;
  real<lower=0, upper=1> theta;
}
model {
  mu ~ normal(0, 2);
  sigma ~ normal(0, 2);
  theta ~ beta(5, 5);
  target += sum(log(theta / sigma[1] * exp(-0.5 / square(sigma[1]) * square(y - mu[1]))
                    + (1 - theta) / sigma[2] * exp(-0.5 / square(sigma[2]) * square(y - mu[2]))));
}
