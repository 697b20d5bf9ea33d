/* Mass-action kinetics. Each reaction turns FIRST + SECOND into THIRD + FOURTH, where species N stands for none. Term k
   of the Jacobian adds SIGN * p[REACTION] * y[PARTNER] to entry SLOT. */

static void append(const double *values, double last, double *restrict out) {
  memcpy(out, values, sizeof(double[N]));
  out[N] = last;
}

static void field(const double *y, const double *p, double *restrict out) {
  double y1[N + 1], change[N + 1] = {0};
  append(y, 1, y1);
  for (int r = 0; r < RATES; r++) {
    double flux = p[r] * y1[FIRST[r]] * y1[SECOND[r]];
    change[FIRST[r]] -= flux;
    change[SECOND[r]] -= flux;
    change[THIRD[r]] += flux;
    change[FOURTH[r]] += flux;
  }
  memcpy(out, change, sizeof(double[N]));
}

static void jacobian(const double *y, const double *p, double *restrict out) {
  double y1[N + 1];
  append(y, 1, y1);
  for (int k = 0; k < TERMS; k++) out[SLOT[k]] += SIGN[k] * p[REACTION[k]] * y1[PARTNER[k]];
}

static double pull_flux(const double *v0, int r) { return v0[THIRD[r]] + v0[FOURTH[r]] - v0[FIRST[r]] - v0[SECOND[r]]; }

static void pull_state(const double *y, const double *p, const double *v, double scale, double *restrict out) {
  double y1[N + 1], v0[N + 1], sum[N + 1] = {0};
  append(y, 1, y1);
  append(v, 0, v0);
  for (int r = 0; r < RATES; r++) {
    double weight = scale * p[r] * pull_flux(v0, r);
    sum[FIRST[r]] += weight * y1[SECOND[r]];
    sum[SECOND[r]] += weight * y1[FIRST[r]];
  }
  memcpy(out, sum, sizeof(double[N]));
}

static void pull_rates(const double *y, const double *v, double scale, double *restrict out) {
  double y1[N + 1], v0[N + 1];
  append(y, 1, y1);
  append(v, 0, v0);
  for (int r = 0; r < RATES; r++) out[r] = scale * pull_flux(v0, r) * y1[FIRST[r]] * y1[SECOND[r]];
}
