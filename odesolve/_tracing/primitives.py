"""What each primitive does, for every pass over a jaxpr. A pass takes the slow way with one that is not listed."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These give their operand back.
IDENTITIES = _names(
    "copy mesh_cast name odesolve_materialise optimization_barrier pvary reshard sharding_constraint stop_gradient"
)
# These keep each element once, and put it elsewhere.
REARRANGING = _names("reshape rev squeeze transpose")
# These read a part of their first operand, at a place that the other operands give.
READS = _names("dynamic_slice gather")
# These write to a part of their first operand, at such a place.
SCATTERS = _names("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
WRITES = SCATTERS | {"dynamic_update_slice"}
# Each element of the result is an element of the first operand.
SELECTING = REARRANGING | READS | _names("broadcast_in_dim slice")
# Each element of a result is an element of some operand.
MOVING = SELECTING | _names("concatenate dynamic_update_slice pad scatter split stack tile unstack")

SUMS = _names("add add_any cumsum reduce_sum scatter-add")
PRODUCTS = _names("conv_general_dilated dot_general")
REDUCTIONS = _names("reduce_max reduce_min reduce_prod reduce_sum")
ROUNDING = _names("ceil floor round")
# Each element of the result is a number that depends on the same element of each operand.
ARITHMETIC = ROUNDING | _names(
    """
    abs acos acosh add add_any asin asinh atan atan2 atanh cbrt clamp complex conj convert_element_type copy cos cosh
    digamma div erf erf_inv erfc exp exp2 expm1 imag integer_pow lgamma log log1p logistic max min mul neg
    one_minus_square pow real rem rsqrt select_n sign sin sinh sqrt square sub tan tanh
    """
)
# The same for comparisons and bits, which have no derivative.
LOGICAL = _names(
    """
    and eq ge gt is_finite le le_to lt lt_to ne nextafter not odesolve_quantile odesolve_threefry or shift_left
    shift_right_arithmetic shift_right_logical xor
    """
)
ELEMENTWISE = ARITHMETIC | LOGICAL
# No element of the result falls when an element of an operand rises.
RISING = (
    IDENTITIES
    | MOVING
    | SUMS
    | ROUNDING
    | _names(
        """
        and asinh atan cbrt clamp convert_element_type erf exp exp2 expm1 logistic max min or reduce_and reduce_max
        reduce_min reduce_or sinh tanh
        """
    )
)

# These call one jaxpr once. Some bring their own derivative.
CUSTOM_DERIVATIVES = _names("custom_jvp_call custom_vjp_call")
PLAIN_CALLS = _names("closed_call jit remat2")
CALLS = PLAIN_CALLS | CUSTOM_DERIVATIVES
CONTROL_FLOW = _names("cond custom_linear_solve scan while")
# These run the user's code outside JAX.
CALLBACKS = _names("buffer_callback debug_callback io_callback odesolve_callback pure_callback")
# These may raise, have an effect or never end, if they are given a state that the solution does not reach.
UNSAFE_TO_PROBE = CALLBACKS | _names("ffi_call odesolve_loop odesolve_raise while")
# These are known to have a derivative in forward mode, if the jaxprs within them do.
HAVE_FORWARD_MODE = (
    RISING
    | WRITES
    | PRODUCTS
    | REDUCTIONS
    | ELEMENTWISE
    | PLAIN_CALLS
    | CONTROL_FLOW
    | _names("argmax argmin cumprod fft iota lu odesolve_sparse_product sort triangular_solve")
)
