/* CVODE's BDF with an analytic Jacobian. `problem.h` defines N, `field`, `jacobian` and, if that is sparse, NONZEROS
   with its ROW_STARTS and COLUMNS. A dense Jacobian is in column-major order. */
#include <math.h>
#include <cvode/cvode.h>
#include <nvector/nvector_serial.h>
#include <sunlinsol/sunlinsol_dense.h>
#include <sunlinsol/sunlinsol_klu.h>

#include "problem.h"

static int on_field(double t, N_Vector y, N_Vector dy, void *p) {
  field(N_VGetArrayPointer(y), p, N_VGetArrayPointer(dy));
  return 0;
}

static int on_jacobian(double t, N_Vector y, N_Vector dy, SUNMatrix J, void *p, N_Vector a, N_Vector b, N_Vector c) {
#ifdef NONZEROS
  for (int i = 0; i <= N; i++) SUNSparseMatrix_IndexPointers(J)[i] = ROW_STARTS[i];
  for (int i = 0; i < NONZEROS; i++) SUNSparseMatrix_IndexValues(J)[i] = COLUMNS[i];
  jacobian(N_VGetArrayPointer(y), p, SUNSparseMatrix_Data(J));
#else
  jacobian(N_VGetArrayPointer(y), p, SUNDenseMatrix_Data(J));
#endif
  return 0;
}

/* Overwrites `state` with the solution at t1. The solver is set up once, and started again on each call. */
int solve(double *state, double *p, double t1, double rtol, double atol) {
  static SUNContext context;
  static N_Vector y;
  static void *memory;
  if (!memory) {
    SUNContext_Create(NULL, &context);
    y = N_VMake_Serial(N, state, context);
    memory = CVodeCreate(CV_BDF, context);
    CVodeInit(memory, on_field, 0, y);
#ifdef NONZEROS
    SUNMatrix J = SUNSparseMatrix(N, N, NONZEROS, CSR_MAT, context);
    SUNLinearSolver solver = SUNLinSol_KLU(y, J, context);
    SUNLinSol_KLUSetOrdering(solver, 0);
#else
    SUNMatrix J = SUNDenseMatrix(N, N, context);
    SUNLinearSolver solver = SUNLinSol_Dense(y, J, context);
#endif
    CVodeSetLinearSolver(memory, solver, J);
    CVodeSetJacFn(memory, on_jacobian);
    CVodeSetMaxNumSteps(memory, 1000000);
    CVodeSetErrFile(memory, NULL);
  }
  double t;
  N_VSetArrayPointer(state, y);
  CVodeReInit(memory, 0, y);
  CVodeSetUserData(memory, p);
  CVodeSStolerances(memory, rtol, atol);
  return CVode(memory, t1, y, &t, CV_NORMAL);
}
