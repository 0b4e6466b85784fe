data {
  int N;
  row_vector[N] u;
  row_vector[N] v;
  array[2] vector[2] alpha;
}
transformed data {
  matrix[3, N] features = append_row(ones_row_vector(N), append_row(-u, -v));
}
parameters {
  simplex[2] theta1;
  simplex[2] theta2;
  positive_ordered[2] phi;
  positive_ordered[2] lam;
}
model {
  theta1 ~ dirichlet(alpha[1]);
  theta2 ~ dirichlet(alpha[2]);
  phi ~ normal([0, 3]', 1);
  lam ~ normal([0, 3]', 1);
  // The exponential log densities are linear in the data, so one product gives them all.
  matrix[2, N] emissions = append_col(log(phi .* lam), append_col(phi, lam)) * features;
  target += hmm_marginal(emissions, append_row(theta1', theta2'), [0.5, 0.5]');
}
