data {
  int N;
  vector[N] x;
  vector[N] y;
}
transformed data {
  matrix[N, 1] design = to_matrix(x);
}
parameters {
  vector[2] beta;
  real<lower=0> sigma;
}
model {
  sigma ~ cauchy(0, 2.5);
  y ~ normal_id_glm(design, beta[1], beta[2:2], sigma);
}
