data {
  int N;
  row_vector[N] y;
}
transformed data {
  matrix[3, N] features = append_row(ones_row_vector(N), append_row(y, square(y)));
}
parameters {
  row_stochastic_matrix[3, 3] transition;
  ordered[3] mu;
  real<lower=0> sigma;
}
model {
  for (k in 1:3) {
    transition[k]' ~ dirichlet(1 + 4 * one_hot_vector(3, k));
  }
  mu ~ normal(0, 5);
  sigma ~ lognormal(0, 0.5);
  // The normal log densities are quadratic in the data, so one product gives them all.
  matrix[3, 3] coefficients = append_col(-0.5 * square(mu), append_col(mu, rep_vector(-0.5, 3))) / square(sigma);
  target += hmm_marginal(coefficients * features, transition, uniform_simplex(3)) - N * log(sigma);
}
