/* The problems of `constrained.py`, for IDA. It cannot solve index 3, so the mechanisms are reduced by hand to the
   form of Gear, Leimkuhler and Gupta: positions, velocities, forces, and a multiplier for each constraint. */

#ifdef PENDULUM
#define N 6
#define DIFFERENTIAL 4

static void residual(double t, const double *y, const double *yp, const double *p, double *r) {
  for (int i = 0; i < 2; i++) {
    r[i] = yp[i] - y[2 + i] + y[5] * y[i];
    r[2 + i] = yp[2 + i] + y[4] * y[i] + i * p[0];
  }
  r[4] = y[0] * y[2] + y[1] * y[3];
  r[5] = y[0] * y[0] + y[1] * y[1] - p[1] * p[1];
}
#endif

#ifdef SQUEEZER
#define N 26
#define LEAST_ALGEBRAIC_ATOL 1
#define DIFFERENTIAL 14

/* Adds the inertia of two links to their rows. The `inner` one turns about its joint with the other. */
static void add_pair(int inner, int base, double own, double coupling, double outer, const double *a, double *r) {
  r[inner] += own * a[inner] + (own + coupling) * a[base];
  r[base] += (own + coupling) * a[inner] + (own + 2 * coupling + outer) * a[base];
}

static void residual(double t, const double *q, const double *yp, const double *p, double *r) {
  const double *v = q + 7, *reactions = q + 14, *multipliers = q + 20;
  double s[7], c[7], *balance = r + 7;
  for (int i = 0; i < 7; i++) s[i] = sin(q[i]), c[i] = cos(q[i]);
  double s01 = sin(q[0] + q[1]), s34 = sin(q[3] + q[4]), s56 = sin(q[5] + q[6]);
  double c01 = cos(q[0] + q[1]), c34 = cos(q[3] + q[4]), c56 = cos(q[5] + q[6]);

  double x = RR * c[0] - D * c01, y = RR * s[0] - D * s01;
  double gaps[6] = {x - SS * s[2] - XB,           y + SS * c[2] - YB,           x - E * s34 - ZT * c[4] - XA,
                    y + E * c34 - ZT * s[4] - YA, x - ZF * c56 - U * s[6] - XA, y - ZF * s56 + U * c[6] - YA};
  double G[6][7] = {{-y, D * s01, -SS * c[2]},
                    {x, -D * c01, -SS * s[2]},
                    {-y, D * s01, 0, -E * c34, ZT * s[4] - E * c34},
                    {x, -D * c01, 0, -E * s34, -ZT * c[4] - E * s34},
                    {-y, D * s01, 0, 0, 0, ZF * s56, ZF * s56 - U * c[6]},
                    {x, -D * c01, 0, 0, 0, -ZF * c56, -ZF * c56 - U * s[6]}};

  double across = SD * c[2] + SC * s[2], up = SD * s[2] - SC * c[2], dx = across + XB - XC, dy = up + YB - YC;
  double near = E - EA, far = ZF - FA, crank = M2 * DA * RR, first = M4 * ZT * near, second = -M6 * U * far;
  balance[0] = crank * s[1] * v[1] * (v[1] + 2 * v[0]) - p[0];
  balance[1] = -crank * s[1] * v[0] * v[0];
  balance[2] = p[1] * (1 - p[2] / sqrt(dx * dx + dy * dy)) * (dy * across - dx * up);
  balance[3] = -first * c[3] * v[4] * v[4];
  balance[4] = first * c[3] * v[3] * (v[3] + 2 * v[4]);
  balance[5] = -second * c[5] * v[6] * v[6];
  balance[6] = second * c[5] * v[5] * (v[5] + 2 * v[6]);
  balance[2] += (M3 * (SA * SA + SB * SB) + I3) * yp[9];
  add_pair(1, 0, M2 * DA * DA + I2, -crank * c[1], M1 * RA * RA + M2 * RR * RR + I1, yp + 7, balance);
  add_pair(3, 4, M4 * near * near + I4, first * s[3], M4 * ZT * ZT + M5 * (TA * TA + TB * TB) + I5, yp + 7, balance);
  add_pair(5, 6, M6 * far * far + I6, second * s[5], M6 * U * U + M7 * (UA * UA + UB * UB) + I7, yp + 7, balance);

  for (int j = 0; j < 7; j++) r[j] = yp[j] - v[j];
  for (int i = 0; i < 6; i++) {
    r[14 + i] = 0, r[20 + i] = gaps[i];
    for (int j = 0; j < 7; j++) {
      r[j] += G[i][j] * multipliers[i];
      balance[j] += G[i][j] * reactions[i];
      r[14 + i] += G[i][j] * v[j];
    }
  }
}
#endif

#ifdef NAND
#define N 14
#define DIFFERENTIAL 14
#define PIECE 5

static double pulse(double t, double delay, double *rate) {
  double phase = fmod(middle, 2 * delay + 10);
  *rate = phase > 2 * delay + 5 ? -1 : phase > delay && phase < delay + 5;
  return fmin(fmax(fmin(phase - delay, 2 * delay + 10 - phase), 0), 5) + *rate * (t - middle);
}

static double forward(const double *channel, double gain, double across, double control, double bias) {
  double excess = fmax(control - channel[0] - channel[1] * (sqrt(channel[2] - bias) - sqrt(channel[2])), 0);
  double open = fmin(across, excess);
  return gain * open * (2 * excess - open) * (1 + 0.02 * across);
}

static void residual(double t, const double *y, const double *yp, const double *p, double *r) {
  double v[19] = {[15] = 5, -2.5}, rate[19] = {0}, net[19] = {0}, bias[2];
  memcpy(v, y, sizeof(double[N])), memcpy(rate, yp, sizeof(double[N]));
  v[17] = pulse(t, 5, rate + 17), v[18] = pulse(t, 15, rate + 18);
#define BRANCH(from, to, current) do { double i = current; net[from] += i, net[to] -= i; } while (0)
  for (int k = 0; k < 3; k++) {
    const int *inner = TRANSISTORS + 7 * k, *bulk = inner + 2, *outer = inner + 4, gate = inner[6];
    const double *channel = CHANNELS + 5 * k;
    for (int side = 0; side < 2; side++) {
      double b = bias[side] = v[bulk[side]] - v[outer[side]];
      double junction = p[1] * (b <= 0 ? 1 / sqrt(1 - b / 0.87) : 1 + b / 1.74);
      BRANCH(inner[side], outer[side], (v[inner[side]] - v[outer[side]]) / 4);
      BRANCH(inner[side], gate, p[0] * (rate[inner[side]] - rate[gate]));
      BRANCH(bulk[side], 16, (v[bulk[side]] + 2.5) / 10);
      BRANCH(bulk[side], outer[side],
             junction * (rate[bulk[side]] - rate[outer[side]]) + (b < 0 ? 1e-14 * expm1(b / 25.85) : 0));
    }
    double across = v[inner[1]] - v[inner[0]];
    BRANCH(inner[1], inner[0],
           across > 0 ? forward(channel, channel[3], across, v[gate] - v[inner[0]], bias[0])
                      : -forward(channel, channel[4], -across, v[gate] - v[inner[1]], bias[1]));
  }
  net[4] += p[2] * rate[4], net[9] += p[2] * rate[9];
  memcpy(r, net, sizeof(double[N]));
}
#endif
