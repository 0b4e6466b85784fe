data {
  int N;
  vector[N] y;
}
transformed data {
  vector[N] squares = square(y);
}
parameters {
  real mu;
  real<lower=-1, upper=1> phi;
  real<lower=0> sigma;
  vector[N] shocks;
}
model {
  vector[N] h = sigma * shocks;
  h[1] /= sqrt(1 - square(phi));
  for (t in 2:N) {
    h[t] = fma(phi, h[t - 1], h[t]);
  }
  mu ~ normal(0, 5);
  sigma ~ std_normal();
  shocks ~ std_normal();
  target += -0.5 * (N * mu + sum(h) + exp(-mu) * dot_product(squares, exp(-h)));
}
