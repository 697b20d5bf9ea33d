/* CVODES' adjoint, by BDF with analytic Jacobians both ways, for the loss sum(WEIGHTS * ys^2). `problem.h` also defines
   RATES, SAVES, WEIGHTS, and the products of a vector with the field's Jacobians: `pull_state` and `pull_rates`. */
#include <cvodes/cvodes.h>

#include "peer.h"

/* So many steps are stored that none is taken twice. */
#define STORED_STEPS 10000

static N_Vector adjoint, gradient;
static int backward;

static int on_adjoint(double t, N_Vector y, N_Vector lambda, N_Vector out, void *p) {
  pull_state(NV_DATA_S(y), p, NV_DATA_S(lambda), -1, NV_DATA_S(out));
  return 0;
}

static int on_integrand(double t, N_Vector y, N_Vector lambda, N_Vector out, void *p) {
  pull_rates(NV_DATA_S(y), NV_DATA_S(lambda), -1, NV_DATA_S(out));
  return 0;
}

/* A sparse matrix needs no transposing: the rows of J are read as columns. */
static int on_adjoint_jacobian(double t, N_Vector y, N_Vector lambda, N_Vector slope, SUNMatrix J, void *p, N_Vector a,
                               N_Vector b, N_Vector c) {
  double *values = entries(J);
  jacobian(NV_DATA_S(y), p, values);
#ifdef NONZEROS
  for (int k = 0; k < NONZEROS; k++) values[k] = -values[k];
#else
  for (int i = 0; i < N; i++)
    for (int j = 0; j <= i; j++) {
      double upper = values[i * N + j], lower = values[j * N + i];
      values[i * N + j] = -lower;
      values[j * N + i] = -upper;
    }
#endif
  return 0;
}

static void create_backward(double end) {
  adjoint = new_vector(N);
  gradient = new_vector(RATES);
  CVodeCreateB(memory, CV_BDF, &backward);
  CVodeInitB(memory, backward, on_adjoint, end, adjoint);
  SUNMatrix J = new_matrix(1);
  CVodeSetLinearSolverB(memory, backward, new_solver(J), J);
  CVodeSetJacFnB(memory, backward, on_adjoint_jacobian);
  CVodeSetMaxNumStepsB(memory, backward, MAX_STEPS);
  CVodeQuadInitB(memory, backward, on_integrand, gradient);
}

static int sweep_forward(const double *ts, double (*ys)[N]) {
  if (adjoint) {
    CVodeAdjReInit(memory);
  } else {
    CVodeAdjInit(memory, STORED_STEPS, CV_HERMITE);
    create_backward(ts[SAVES - 1]);
  }
  for (int i = 0; i < SAVES; i++) {
    double t;
    int checkpoints;
    if (CVodeF(memory, ts[i], state, &t, CV_NORMAL, &checkpoints) < 0) return -1;
    memcpy(ys[i], NV_DATA_S(state), sizeof ys[i]);
  }
  return 0;
}

/* The adjoint jumps at each save time, so BDF starts again there. */
static int sweep_backward(const double *ts, double (*ys)[N]) {
  N_VConst(0, adjoint);
  N_VConst(0, gradient);
  for (int i = SAVES - 1; i >= 0; i--) {
    double t;
    for (int j = 0; j < N; j++) NV_Ith_S(adjoint, j) += 2 * WEIGHTS[i * N + j] * ys[i][j];
    CVodeReInitB(memory, backward, ts[i], adjoint);
    CVodeQuadReInitB(memory, backward, gradient);
    if (CVodeB(memory, i ? ts[i - 1] : 0, CV_NORMAL) < 0) return -1;
    CVodeGetB(memory, backward, &t, adjoint);
    CVodeGetQuadB(memory, backward, &t, gradient);
  }
  return 0;
}

/* Fills `out` with the gradient in `p`. The result is negative after a failure. */
int run(const double *y0, double *p, const double *ts, double *out, int saves, double rtol, double atol) {
  static double ys[SAVES][N];
  restart(y0, p, rtol, atol);
  if (sweep_forward(ts, ys) < 0) return -1;
  CVodeSetUserDataB(memory, backward, p);
  CVodeSStolerancesB(memory, backward, rtol, 10 * atol); /* A tighter one costs steps and gains no digits. */
  if (sweep_backward(ts, ys) < 0) return -1;
  memcpy(out, NV_DATA_S(gradient), sizeof(double[RATES]));
  return 0;
}
