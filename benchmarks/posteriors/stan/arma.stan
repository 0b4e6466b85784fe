data {
  int N;
  vector[N] y;
}
parameters {
  real mu;
  real<lower=0> sigma;
  real<lower=-1, upper=1> phi;
  real<lower=-1, upper=1> theta;
}
model {
  real minus_theta = -theta;
  vector[N] errors;
  errors[1] = y[1] - mu - phi * mu;
  for (t in 2:N) {
    errors[t] = fma(minus_theta, errors[t - 1], y[t] - fma(phi, y[t - 1], mu));
  }
  mu ~ normal(0, 10);
  sigma ~ cauchy(0, 2.5);
  target += -0.5 * dot_self(errors) / square(sigma) - N * log(sigma);
}
