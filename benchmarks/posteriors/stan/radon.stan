data {
  int N;
  array[N] int county;
  vector[N] floor;
  vector[N] y;
}
transformed data {
  matrix[N, 1] design = to_matrix(floor);
  array[N] int group;
  for (n in 1:N) {
    group[n] = county[n] + 1;
  }
}
parameters {
  real mu;
  real<lower=0> tau;
  vector[max(group)] offsets;
  real beta;
  real<lower=0> sigma;
}
model {
  mu ~ normal(0, 10);
  tau ~ std_normal();
  offsets ~ std_normal();
  beta ~ normal(0, 10);
  sigma ~ std_normal();
  vector[rows(offsets)] intercepts = mu + tau * offsets;
  y ~ normal_id_glm(design, intercepts[group], [beta]', sigma);
}
