// The states are summed out by hand: chi[t] is the chance that an animal alive at t is never seen again.
data {
  int N;
  int K;
  matrix[N, K] y;
}
transformed data {
  // Between its first and last captures an animal is known to be alive.
  matrix[N, K - 1] survived = rep_matrix(0, N, K - 1);
  vector[N] caught = zeros_vector(N);
  array[N] int last;
  for (n in 1:N) {
    int first = 0;
    for (t in 1:K) {
      if (y[n, t] == 1) {
        first = first == 0 ? t : first;
        last[n] = t;
      }
    }
    for (t in first:(last[n] - 1)) {
      survived[n, t] = 1;
      caught[n] += y[n, t + 1];
    }
  }
  vector[N] missed = survived * ones_vector(K - 1) - caught;
}
parameters {
  vector<lower=0, upper=1>[K - 1] phi;
  real<lower=0, upper=1> p;
}
model {
  vector[K] chi;
  chi[K] = 1;
  for (back in 1:(K - 1)) {
    int t = K - back;
    chi[t] = 1 - phi[t] + phi[t] * (1 - p) * chi[t + 1];
  }
  vector[K] log_chi = log(chi);
  target += sum(survived * log(phi)) + sum(caught * log(p)) + sum(missed * log1m(p)) + sum(log_chi[last]);
}
