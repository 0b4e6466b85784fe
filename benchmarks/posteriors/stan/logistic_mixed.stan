data {
  int N;
  int K;
  matrix[N, K] x;
  array[N] int y;
  array[N] int group;
}
transformed data {
  array[N] int index;
  for (n in 1:N) {
    index[n] = group[n] + 1;
  }
}
parameters {
  real alpha;
  real<lower=0> tau;
  vector[K] beta;
  vector[max(index)] offsets;
}
model {
  alpha ~ normal(0, 2.5);
  tau ~ std_normal();
  beta ~ normal(0, 2.5);
  offsets ~ std_normal();
  vector[rows(offsets)] intercepts = alpha + tau * offsets;
  y ~ bernoulli_logit_glm(x, intercepts[index], beta);
}
