/* What `cvode.c` and `cvodes.c` share. `problem.h` defines N, `field`, `jacobian` and, if that is sparse, NONZEROS with
   its ROW_STARTS and COLUMNS. A dense Jacobian is in column-major order, and LAPACK factorises it if that is defined.
   SUNDIALS clears a matrix before `jacobian` fills it. */
#include <math.h>
#include <string.h>
#include <nvector/nvector_serial.h>
#include <sunlinsol/sunlinsol_dense.h>
#include <sunlinsol/sunlinsol_klu.h>
#include <sunlinsol/sunlinsol_lapackdense.h>

#include "problem.h"

#define MAX_STEPS 1000000

static SUNContext context;
static N_Vector state;
static void *memory;

static N_Vector new_vector(int size) {
  N_Vector vector = N_VNew_Serial(size, context);
  N_VEnableFusedOps_Serial(vector, SUNTRUE);
  N_VConst(0, vector);
  return vector;
}

#ifdef NONZEROS
static SUNMatrix new_matrix(int transposed) {
  return SUNSparseMatrix(N, N, NONZEROS, transposed ? CSC_MAT : CSR_MAT, context);
}

static SUNLinearSolver new_solver(SUNMatrix J) {
  SUNLinearSolver solver = SUNLinSol_KLU(state, J, context);
  SUNLinSol_KLUSetOrdering(solver, 0); /* AMD. */
  solver->ops->initialize = NULL;      /* It would analyse the pattern again at every restart. */
  return solver;
}

static double *entries(SUNMatrix J) {
  for (int i = 0; i <= N; i++) SM_INDEXPTRS_S(J)[i] = ROW_STARTS[i];
  for (int i = 0; i < NONZEROS; i++) SM_INDEXVALS_S(J)[i] = COLUMNS[i];
  return SM_DATA_S(J);
}
#else
static SUNMatrix new_matrix(int transposed) { return SUNDenseMatrix(N, N, context); }

static SUNLinearSolver new_solver(SUNMatrix J) {
#ifdef LAPACK
  return SUNLinSol_LapackDense(state, J, context);
#else
  return SUNLinSol_Dense(state, J, context);
#endif
}

static double *entries(SUNMatrix J) { return SM_DATA_D(J); }
#endif

static int on_field(double t, N_Vector y, N_Vector dy, void *p) {
  field(NV_DATA_S(y), p, NV_DATA_S(dy));
  return 0;
}

static int on_jacobian(double t, N_Vector y, N_Vector dy, SUNMatrix J, void *p, N_Vector a, N_Vector b, N_Vector c) {
  jacobian(NV_DATA_S(y), p, entries(J));
  return 0;
}

static void create(void) {
  SUNContext_Create(SUN_COMM_NULL, &context);
  SUNContext_ClearErrHandlers(context);
  state = new_vector(N);
  memory = CVodeCreate(CV_BDF, context);
  CVodeInit(memory, on_field, 0, state);
  SUNMatrix J = new_matrix(0);
  CVodeSetLinearSolver(memory, new_solver(J), J);
  CVodeSetJacFn(memory, on_jacobian);
  CVodeSetMaxNumSteps(memory, MAX_STEPS);
}

/* The solver is set up once, and started again on each call. */
static void restart(const double *y0, double *p, double rtol, double atol) {
  if (!memory) create();
  memcpy(NV_DATA_S(state), y0, sizeof(double[N]));
  CVodeReInit(memory, 0, state);
  CVodeSetUserData(memory, p);
  CVodeSStolerances(memory, rtol, atol);
}
