/* CVODE's BDF with an analytic Jacobian. */
#include <cvode/cvode.h>

#include "peer.h"

/* Fills a row of `ys` for each of `ts`. The result is negative after a failure. */
int run(const double *y0, double *p, const double *ts, double (*ys)[N], int saves, double rtol, double atol) {
  restart(y0, p, rtol, atol);
  for (int i = 0; i < saves; i++) {
    double t;
    if (CVode(memory, ts[i], state, &t, CV_NORMAL) < 0) return -1;
    memcpy(ys[i], NV_DATA_S(state), sizeof ys[i]);
  }
  return 0;
}
