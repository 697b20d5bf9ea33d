/* IDA, with a Jacobian by differences. `problem.h` defines N, DIFFERENTIAL and `residual`. The first DIFFERENTIAL
   unknowns have rates, and only their error is controlled, as index 2 requires. If it defines PIECE, the residual jumps
   at each multiple of that time, and IDA starts again there. */
#include <math.h>
#include <string.h>
#include <ida/ida.h>
#include <nvector/nvector_serial.h>
#include <sunlinsol/sunlinsol_dense.h>

static double middle; /* Of the present piece. */

#include "problem.h"

/* That of an algebraic unknown sizes its differences, which rounding can swamp. */
#ifndef LEAST_ALGEBRAIC_ATOL
#define LEAST_ALGEBRAIC_ATOL 0
#endif

static SUNContext context;
static N_Vector state, rate, absolute;
static void *memory;

static int on_residual(double t, N_Vector y, N_Vector yp, N_Vector r, void *p) {
  residual(t, NV_DATA_S(y), NV_DATA_S(yp), p, NV_DATA_S(r));
  return 0;
}

static N_Vector new_vector(void) {
  N_Vector vector = N_VNew_Serial(N, context);
  N_VEnableFusedOps_Serial(vector, SUNTRUE);
  N_VConst(0, vector);
  return vector;
}

static void create(void) {
  SUNContext_Create(SUN_COMM_NULL, &context);
  SUNContext_ClearErrHandlers(context);
  state = new_vector(), rate = new_vector(), absolute = new_vector();
  N_Vector has_rate = new_vector();
  for (int i = 0; i < DIFFERENTIAL; i++) NV_Ith_S(has_rate, i) = 1;
  memory = IDACreate(context);
  IDAInit(memory, on_residual, 0, state, rate);
  SUNMatrix J = SUNDenseMatrix(N, N, context);
  IDASetLinearSolver(memory, SUNLinSol_Dense(state, J, context), J);
  IDASetId(memory, has_rate);
  IDASetSuppressAlg(memory, SUNTRUE);
  IDASetMaxNumSteps(memory, 1000000);
}

/* `start` holds a consistent state and then its rate. The result is negative after a failure. */
int run(const double *start, double *p, const double *t1, double *y1, int saves, double rtol, double atol) {
  if (!memory) create();
  memcpy(NV_DATA_S(state), start, sizeof(double[N]));
  memcpy(NV_DATA_S(rate), start + N, sizeof(double[N]));
  IDASetUserData(memory, p);
  for (int i = 0; i < N; i++) NV_Ith_S(absolute, i) = i < DIFFERENTIAL ? atol : fmax(atol, LEAST_ALGEBRAIC_ATOL);
  IDASVtolerances(memory, rtol, absolute);
  for (double t = 0, end = *t1; t < *t1;) {
    IDAReInit(memory, t, state, rate);
#ifdef PIECE
    end = t + PIECE, middle = t + PIECE / 2.0;
    if (IDACalcIC(memory, IDA_YA_YDP_INIT, end) < 0) return -1;
#endif
    IDASetStopTime(memory, end);
    if (IDASolve(memory, end, &t, state, rate, IDA_NORMAL) < 0) return -1;
  }
  memcpy(y1, NV_DATA_S(state), sizeof(double[N]));
  return 0;
}
