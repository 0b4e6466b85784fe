data {
  int N;
  vector[N] sigma;
  vector[N] y;
}
parameters {
  real mu;
  real<lower=0> tau;
  vector[N] theta_trans;
}
model {
  mu ~ normal(0, 5);
  tau ~ cauchy(0, 5);
  theta_trans ~ std_normal();
  y ~ normal(mu + tau * theta_trans, sigma);
}
generated quantities {
  vector[N] theta = mu + tau * theta_trans;
}
