/* Tsit5 on the Lorenz system, as in bare_loop.py. WEIGHTS holds the six stages' rows and then the error's. */
#include <math.h>
#include <string.h>

static const double weights[7][7] = {WEIGHTS};

static inline void field(const double *y, double *f) {
    f[0] = 10 * (y[1] - y[0]);
    f[1] = y[0] * (28 - y[2]) - y[1];
    f[2] = y[0] * y[1] - 8.0 / 3 * y[2];
}

static inline double combined(int row, double k[7][3], int i) {
    double sum = weights[row][0] * k[0][i];
    for (int j = 1; j <= row; j++) sum += weights[row][j] * k[j][i];
    return sum;
}

void solve(double *ys, int members, double t1, double tolerance) {
    for (double *y = ys; y < ys + 3 * members; y += 3) {
        double t = 0, h = 1e-3, k[7][3], next[3];
        field(y, k[0]);
        while (t < t1) {
            h = fmin(h, t1 - t);
#pragma GCC unroll 6
            for (int stage = 0; stage < 6; stage++) {
                for (int i = 0; i < 3; i++) next[i] = y[i] + h * combined(stage, k, i);
                field(next, k[stage + 1]);
            }
            double squares = 0;
            for (int i = 0; i < 3; i++) {
                double size = fabs(y[i]) > fabs(next[i]) ? fabs(y[i]) : fabs(next[i]);
                double error = h * combined(6, k, i) / (tolerance + tolerance * size);
                squares += error * error / 3;
            }
            if (squares <= 1) {
                t += h;
                memcpy(y, next, sizeof next);
                memcpy(k[0], k[6], sizeof next);
            }
            double factor = 0.9 * pow(squares, -0.1);
            h *= factor < 0.2 ? 0.2 : factor > 10 ? 10 : factor;
        }
    }
}
